"""One worker's stream, from its Welcome to the end of its epoch."""

import asyncio
from collections import deque
from collections.abc import Sequence
from copy import copy
from time import monotonic

from grpc import StatusCode

from baton.v1 import worker_pb2
from scheduler_svc.core.messages import WorkerSpec
from scheduler_svc.core.state.plan import Order
from scheduler_svc.server.errors import Status
from scheduler_svc.server.limits import MAX_UNSENT_ORDER_BYTES
from scheduler_svc.server.requests.manager import Observer
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.vocabulary import Vocabulary
from scheduler_svc.server.workers import logprobs, serialization
from scheduler_svc.server.workers.own_requests import OwnRequests

_NOT_READING = Status(
    StatusCode.RESOURCE_EXHAUSTED,
    f"the worker left more than {MAX_UNSENT_ORDER_BYTES:,} bytes of orders unread",
)


class WorkerConnection:
    def __init__(
        self,
        hello: worker_pb2.Hello,
        epoch: int,
        spec: WorkerSpec,
        model: Model,
        vocabulary: Vocabulary,
        observer: Observer,
    ) -> None:
        """Joins the core. Raises Incompatible."""
        self.worker = model.core.join(
            spec, monotonic(), hello.cached_blocks, hello.host_cached_blocks
        )
        self.worker.payload = self
        self.name, self.instance, self.kv_address = hello.name, hello.instance, hello.kv_address
        self.epoch = epoch
        self.model = model
        self.vocabulary = vocabulary
        self.silent_checks = 0
        self.status: Status | None = None
        self.closed = asyncio.Event()
        self.drained = False
        self.empty = asyncio.Event()  # it has been drained, or is gone
        self._unsent: deque[tuple[worker_pb2.AttachResponse, int]] = deque()
        self._unsent_bytes = 0
        self._abilities = copy(hello.abilities)  # or it would keep the whole message
        self._own = OwnRequests(self.worker, model, observer)
        self._wake = asyncio.Event()
        model.plan_soon()

    def send(self, message: worker_pb2.AttachResponse) -> None:
        size = message.ByteSize()
        self._unsent.append((message, size))
        self._unsent_bytes += size
        self._wake.set()

    def send_orders(self, orders: Sequence[Order]) -> None:
        if self.status is not None:
            return
        # Only what earlier plans left counts, because one plan may rightly fill a large worker.
        if self._unsent_bytes > MAX_UNSENT_ORDER_BYTES:
            self.close(_NOT_READING)
            return
        for message in serialization.write_orders(orders, self.vocabulary, self._abilities):
            self.send(message)

    async def next_message(self) -> worker_pb2.AttachResponse:
        while not self._unsent:
            self._wake.clear()
            await self._wake.wait()
        message, size = self._unsent.popleft()
        self._unsent_bytes -= size
        return message

    def report(self, message: worker_pb2.Report) -> None:
        """Raises Refusal or ProtocolViolation."""
        report = serialization.read_report(message, self.vocabulary.size, not self.worker.stepped)
        if self.status is not None:
            return
        if message.logprobs or self.worker.with_logprobs:
            logprobs.store(message.logprobs, report, self.worker, self.vocabulary)
        if any(report):  # not just a heartbeat
            self.model.plan_soon()
            self.model.core.report(self.worker, report, monotonic())
        if message.HasField("own"):
            self.model.plan_soon()
            self._own.report(message.own)

    def drain(self) -> None:
        self.model.core.drain(self.worker, monotonic())
        self.model.plan_soon()

    def report_drained(self) -> None:
        if not self.empty.is_set():
            self.drained = True
            self.empty.set()
            self.send(worker_pb2.AttachResponse(drained=worker_pb2.Drained()))

    def close(self, status: Status) -> None:
        if self.status is None:
            self.status = status
            self._unsent.clear()
            self.closed.set()
            self.empty.set()
            self.model.core.leave(self.worker, monotonic())
            self.model.plan_soon()
