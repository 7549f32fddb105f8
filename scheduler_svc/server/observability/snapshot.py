"""What is known of one request, with nothing that keeps its prompt or its call alive."""

from collections.abc import Sequence
from typing import NamedTuple

from grpc import StatusCode

from baton.net.protocol import printable
from baton.telemetry.tracing import TraceIds
from baton.v1 import scheduler_pb2
from scheduler_svc.core.state.lifecycle import WAITING, State
from scheduler_svc.core.state.reasons import (
    Cause,
    Displaced,
    Preempted,
    Record,
    RequestRef,
    Reused,
    Wait,
)
from scheduler_svc.server.errors import Status
from scheduler_svc.server.requests.request import ServerRequest

# Their clients resume them, and that is when their answers count.
CUT_OFF = (StatusCode.UNAVAILABLE, StatusCode.ABORTED)

_STOPPED = WAITING | {State.YIELDING}
_UNANNOUNCED = "its engine had not yet told Baton of it"


class Victim(NamedTuple):
    """A preemption, as its winner saw it."""

    at_s: float
    request: RequestRef
    how: Preempted


class RequestSnapshot(NamedTuple):
    request_id: str
    tenant: str
    priority: int
    model: str
    ids: TraceIds
    arrival_s: float
    end_s: float  # the present, if it is live
    status: Status | None
    history: Sequence[Record]
    victims: Sequence[Victim]
    pending_reason: str  # why it waited before the core had it
    last_wait: str  # why it was waiting at `end_s`
    ttft_ms: float | None
    tpot_ms: float | None  # of an answer that was written from its start, less its reader's delays
    ttft_slo_ms: float
    tpot_slo_ms: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    resumed: bool
    observed: bool
    whole: bool = False  # its reply was not streamed, so it has no TTFT and no TPOT
    session_id: str = ""
    reused: Reused | None = None

    @property
    def duration_ms(self) -> float:
        return (self.end_s - self.arrival_s) * 1000

    @property
    def awaited_ms(self) -> float:
        """The time to its first token, or all its time if it has had none."""
        return self.duration_ms if self.ttft_ms is None else self.ttft_ms

    @property
    def missed_ttft(self) -> bool:
        return 0 < self.ttft_slo_ms < self.awaited_ms and not (self.resumed or self.whole)

    @property
    def missed(self) -> bool:
        return self.missed_ttft or 0 < self.tpot_slo_ms < (self.tpot_ms or 0)

    @property
    def state(self) -> str:
        if self.status is None:
            return str(self.history[-1].state) if self.history else "queued"
        if reason := self.status.finish_reason:
            return scheduler_pb2.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()
        return self.status.code.name

    @property
    def error(self) -> str | None:
        """Safe for a log, a span or an operator."""
        if self.status is None or self.status.finish_reason:
            return None
        if self.status.quotes_prompt:
            return "the prompt was refused"
        return printable(self.status.message)


def snapshot_of(
    request: ServerRequest,
    now_s: float,
    session_id: str,
    last_wait: str = "",
    victims: Sequence[Victim] = (),
) -> RequestSnapshot:
    params, core_request, status = request.params, request.core_request, request.status
    targets = core_request or params  # the core fills in those of the priority
    ttft_ms = tpot_ms = None
    if core_request and core_request.first_token_s is not None and not core_request.whole:
        ttft_ms = (core_request.first_token_s - request.arrival_s) * 1000
        if request.output_tokens > 1 and params.resume is None:
            writing_s = now_s - core_request.first_token_s - _unread_s(core_request.history, now_s)
            # The time covers any tokens past the end that a stop string or a Finish gave it.
            written = max(request.output_tokens, len(core_request.output))
            tpot_ms = writing_s * 1000 / (written - 1)
    if status and status.message:  # it may quote the prompt, or much that the client sent
        status = status._replace(message="" if status.quotes_prompt else printable(status.message))
    # By position, which takes half the time, as this runs for every request.
    return RequestSnapshot(
        params.request_id,
        params.tenant,
        params.priority,
        request.model.name if request.model else params.model,
        request.trace,
        request.arrival_s,
        now_s,
        status,
        core_request.history if core_request else (),
        victims,
        _UNANNOUNCED if core_request and core_request.owner else request.pending_reason,
        last_wait,
        ttft_ms,
        tpot_ms,
        targets.ttft_slo_ms,
        targets.tpot_slo_ms,
        request.prompt_tokens,
        core_request.cached_tokens if core_request else 0,
        request.output_tokens,
        core_request.preemptions if core_request else 0,
        params.resume is not None,
        request.observed,
        core_request.whole if core_request else False,
        session_id,
        core_request.reused if core_request else None,
    )


def _unread_s(history: Sequence[Record], now_s: float) -> float:
    """For how long it was paused because its client was not reading."""
    total_s, since_s = 0.0, None
    for at_s, state, _, reason in history:
        if since_s is not None and (state not in _STOPPED or isinstance(reason, Wait | Displaced)):
            total_s, since_s = total_s + at_s - since_s, None
        if isinstance(reason, Wait) and reason.cause is Cause.READER:
            since_s = at_s
    return total_s if since_s is None else total_s + now_s - since_s
