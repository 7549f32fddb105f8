"""An engine of slots only, for the part of the vLLM plug-in that needs no vLLM."""

import time
from dataclasses import dataclass, field

from baton.v1 import worker_pb2 as pb
from baton.vllm.admission import AdmissionController


@dataclass(eq=False)
class Request:
    request_id: str
    max_tokens: int
    arrival_time: float = field(default_factory=time.time)
    num_output_tokens: int = 0
    preemptions: int = 0
    loading: bool = False  # it cannot be preempted

    @property
    def done(self):
        return self.num_output_tokens >= self.max_tokens


class SmallEngine:
    def __init__(self, network, settings, slots):
        self.network, self.slots = network, slots
        self.admission = AdmissionController(self, network, settings)
        self.running, self.waiting, self.held = [], [], set()

    def add(self, name, max_tokens=10**6, **fields) -> Request:
        request = Request(name, max_tokens)
        self.waiting.append(request)
        self.admission.add(request, pb.OwnRequest(request_id=name, prompt_tokens=10, **fields))
        return request

    def step(self):
        for request in list(self.running):
            request.num_output_tokens += 1
            if request.done:
                self.running.remove(request)
                self.admission.end(request.request_id, finished=True)
        self.admission.before_step(only_held=bool(self.held) and not (self.running or self.waiting))
        while self.waiting and len(self.running) < self.slots:
            self.running.append(self.waiting.pop(0))
        self.admission.after_step()

    def has_started(self, request):
        return request in self.running

    def hold(self, requests):
        self.waiting = [request for request in self.waiting if request not in requests]
        self.held.update(requests)

    def release(self, request):
        if request in self.held:
            self.held.remove(request)
            self.waiting.append(request)

    def preempt(self, request):
        if not request.loading:
            self.running.remove(request)
            self.waiting.insert(0, request)
            request.preemptions += 1
        return not request.loading
