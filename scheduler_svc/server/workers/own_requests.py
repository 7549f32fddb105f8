"""The requests that one engine has brought. They are like any other, but have no client."""

from array import array
from collections.abc import Iterable
from time import monotonic

from grpc import StatusCode

from baton.hashing import rechain
from baton.net.protocol import printable
from baton.v1 import worker_pb2 as pb
from scheduler_svc.core.messages import OwnEvent
from scheduler_svc.core.state.entities import Worker
from scheduler_svc.server import checks, limits
from scheduler_svc.server.errors import invalid, refusal
from scheduler_svc.server.requests.manager import Observer
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.params import RequestParams, Resume
from scheduler_svc.server.requests.request import ServerRequest

_EVENTS = {pb.OwnEventKind.Value(f"OWN_EVENT_KIND_{event.name}"): event for event in OwnEvent}


class OwnRequests:
    def __init__(self, worker: Worker, model: Model, observer: Observer) -> None:
        self._worker = worker
        self._model = model
        self._observer = observer
        self._requests: dict[int, ServerRequest] = {}

    def report(self, report: pb.OwnNews) -> None:
        """Raises Refusal."""
        if not self._worker.spec.self_paced:
            raise invalid("report.own needs abilities.self_paced")
        if len(report.handles) != len(report.output_tokens):
            counts = f"{len(report.handles)} handles and {len(report.output_tokens)} output_tokens"
            raise invalid(f"report.own has {counts}")
        now_s = monotonic()
        for announced in report.announced:
            self._announce(announced, now_s)
        if report.handles:
            self._count(zip(report.handles, report.output_tokens, strict=True), now_s)
        for event in report.events:
            self._apply(event, now_s)

    def _announce(self, own: pb.OwnRequest, now_s: float) -> None:
        if own.handle in self._requests:
            raise invalid(f"report.own announces handle {own.handle}, which is live")
        if len(self._requests) >= limits.MAX_OWN_REQUESTS:
            why = f"the worker has {limits.MAX_OWN_REQUESTS:,} own requests, which is the limit"
            raise refusal(StatusCode.RESOURCE_EXHAUSTED, why)
        checks.number("report.own.age_ms", own.age_ms, 0, limits.MAX_DURATION_MS)
        trace = self._observer.begin(own.traceparent, own.tracestate)
        request = ServerRequest(own.handle, None, trace, now_s - own.age_ms / 1000, _params(own))
        request.model, request.observed = self._model, own.observed
        request.output_tokens = own.output_tokens
        self._requests[own.handle] = request
        core_request = request.new_core_request(own.prompt_tokens)
        core_request.owner = self._worker
        if own.block_hashes:
            blocks = max(0, own.prompt_tokens - 1) // self._worker.spec.block_tokens
            hashes = rechain(own.block_hashes[:blocks])
            core_request.hash_blocks = lambda _: hashes
        written = min(own.output_tokens, self._worker.max_length, limits.MAX_RESUME_TOKENS)
        core_request.output = array("i", [0]) * written
        request.submit(core_request)

    def _count(self, counts: Iterable[tuple[int, int]], now_s: float) -> None:
        requests = []
        for handle, output_tokens in counts:
            request = self._find(handle)
            assert request.core_request is not None
            request.output_tokens = output_tokens
            requests.append((request.core_request, min(output_tokens, limits.MAX_RESUME_TOKENS)))
        self._model.core.count(self._worker, requests, now_s)

    def _apply(self, event: pb.OwnEvent, now_s: float) -> None:
        request, kind = self._find(event.handle), _EVENTS.get(event.kind)
        if kind is None:
            raise invalid(f"report.own.events.kind {event.kind} is unknown")
        if kind in (OwnEvent.FINISHED, OwnEvent.ABORTED):
            del self._requests[event.handle]
        assert request.core_request is not None
        self._model.core.own_event(request.core_request, kind, now_s)

    def _find(self, handle: int) -> ServerRequest:
        if request := self._requests.get(handle):
            return request
        raise invalid(f"report.own names handle {handle}, which is not live")


def _params(own: pb.OwnRequest) -> RequestParams:
    """These came from the engine's clients, so a bad one is mended and costs nobody else."""
    return RequestParams(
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
