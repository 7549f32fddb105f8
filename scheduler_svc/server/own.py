"""The requests that one engine has brought. They are jobs like any other, but have no client."""

from array import array
from collections.abc import Iterable
from time import monotonic

from grpc import StatusCode

from baton.hashing import rechain
from baton.v1 import worker_pb2 as pb
from scheduler_svc.core.messages import OwnEvent
from scheduler_svc.core.worker import Worker
from scheduler_svc.server import checks, limits
from scheduler_svc.server.errors import invalid, printable, refusal
from scheduler_svc.server.job import Job
from scheduler_svc.server.model import Model
from scheduler_svc.server.outbox import Outbox
from scheduler_svc.server.validation import Ask, Resume
from scheduler_svc.server.witness import Witness

_EVENTS = {pb.OwnEventKind.Value(f"OWN_EVENT_KIND_{event.name}"): event for event in OwnEvent}


class _NoClient(Outbox):
    def touch(self, job: Job) -> None:
        pass


class OwnRequests:
    def __init__(self, worker: Worker, model: Model, witness: Witness) -> None:
        self._worker = worker
        self._model = model
        self._witness = witness
        self._outbox = _NoClient("Attach")
        self._jobs: dict[int, Job] = {}

    def take(self, news: pb.OwnNews) -> None:
        """Raises Refusal."""
        if not self._worker.spec.self_paced:
            raise invalid("report.own needs abilities.self_paced")
        if len(news.handles) != len(news.output_tokens):
            counts = f"{len(news.handles)} handles and {len(news.output_tokens)} output_tokens"
            raise invalid(f"report.own has {counts}")
        now_s = monotonic()
        for announced in news.announced:
            self._announce(announced, now_s)
        if news.handles:
            self._count(zip(news.handles, news.output_tokens, strict=True), now_s)
        for event in news.events:
            self._apply(event, now_s)

    def _announce(self, own: pb.OwnRequest, now_s: float) -> None:
        if own.handle in self._jobs:
            raise invalid(f"report.own announces handle {own.handle}, which is live")
        if len(self._jobs) >= limits.MAX_OWN_REQUESTS:
            why = f"the worker has {limits.MAX_OWN_REQUESTS:,} own requests, which is the limit"
            raise refusal(StatusCode.RESOURCE_EXHAUSTED, why)
        checks.number("report.own.age_ms", own.age_ms, 0, limits.MAX_DURATION_MS)
        trace = self._witness.begin(own.traceparent, own.tracestate)
        job = Job(own.handle, self._outbox, trace, now_s - own.age_ms / 1000, _ask(own))
        job.model, job.observed, job.output_tokens = self._model, own.observed, own.output_tokens
        self._jobs[own.handle] = job
        request = job.new_request(own.prompt_tokens)
        request.home = self._worker
        if own.block_hashes:
            blocks = max(0, own.prompt_tokens - 1) // self._worker.spec.block_tokens
            hashes = rechain(own.block_hashes[:blocks])
            request.hash_blocks = lambda _: hashes
        written = min(own.output_tokens, self._worker.max_length, limits.MAX_RESUME_TOKENS)
        request.output = array("i", [0]) * written
        self._model.submit(job, request)

    def _count(self, counts: Iterable[tuple[int, int]], now_s: float) -> None:
        requests = []
        for handle, output_tokens in counts:
            job = self._find(handle)
            assert job.request is not None
            job.output_tokens = output_tokens
            requests.append((job.request, min(output_tokens, limits.MAX_RESUME_TOKENS)))
        self._model.core.count(self._worker, requests, now_s)

    def _apply(self, event: pb.OwnEvent, now_s: float) -> None:
        job, kind = self._find(event.handle), _EVENTS.get(event.kind)
        if kind is None:
            raise invalid(f"report.own.events.kind {event.kind} is unknown")
        if kind in (OwnEvent.FINISHED, OwnEvent.ABORTED):
            del self._jobs[event.handle]
        assert job.request is not None
        self._model.core.own_event(job.request, kind, now_s)

    def _find(self, handle: int) -> Job:
        if job := self._jobs.get(handle):
            return job
        raise invalid(f"report.own names handle {handle}, which is not live")


def _ask(own: pb.OwnRequest) -> Ask:
    """These came from the engine's clients, so a bad one is mended and costs nobody else."""
    return Ask(
        printable(own.request_id)[: limits.MAX_NAME_CHARS] or f"own-{own.handle}",
        "",
        printable(own.tenant)[: limits.MAX_NAME_CHARS],
        own.priority,
        _target_ms(own.ttft_slo_ms),
        _target_ms(own.tpot_slo_ms),
        max_tokens=own.max_tokens or None,
        ignore_eos=own.ignore_eos,
        resume=Resume(array("i"), 0, "") if own.output_tokens else None,
        needs=frozenset(),
    )


def _target_ms(value: float) -> float:
    return value if 0 < value <= limits.MAX_DURATION_MS else 0.0
