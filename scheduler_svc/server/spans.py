"""A request's trace, as a view of its history. docs/tracing.md describes the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from baton.tracing import Attributes, Span, TraceIds
from baton.v1 import scheduler_pb2
from scheduler_svc.core.reasons import Displaced, Note, Other, Preempted, Record, Wait
from scheduler_svc.core.states import State
from scheduler_svc.server.errors import Ending, printable
from scheduler_svc.server.job import Job

ROOT = "baton.request"

_QUEUE, _PREEMPTION = "baton.queue", "baton.preemption"
_WORK = {
    State.PREFILLING: "baton.prefill",
    State.TRANSFERRING: "baton.transfer",
    State.DECODING: "baton.decode",
}
_FINISH_REASONS = {
    scheduler_pb2.FINISH_REASON_STOP: "stop",
    scheduler_pb2.FINISH_REASON_LENGTH: "length",
}

_Values = dict[str, str | bool | int | float | Sequence[str]]


class Story(NamedTuple):
    """All that a trace needs, and nothing that keeps a prompt or a call alive."""

    ids: TraceIds
    start_s: float
    end_s: float
    attributes: Attributes
    error: str | None
    history: Sequence[Record]
    last_wait: str  # if it ended while it waited


@dataclass
class _Phase:
    name: str
    start_s: float
    records: list[Record] = field(default_factory=list)


def story(job: Job, ending: Ending, last_wait: str) -> Story:
    error = None
    if not ending.finish_reason:
        error = "the prompt was refused" if ending.quotes_prompt else printable(ending.message)
    attributes = _asked(job) | _answered(job, ending)
    history = job.request.history if job.request else []
    if job.lobby_wait:
        history = [Record(job.arrival_s, State.QUEUED, "", Note(job.lobby_wait)), *history]
    return Story(job.trace, job.arrival_s, monotonic(), attributes, error, history, last_wait)


def build(story: Story) -> Iterator[Span]:
    """The root, and children that tile its time."""
    links = [link for record in story.history for link in _links(record)]
    yield Span(
        ROOT,
        *(story.ids, story.start_s, story.end_s, story.attributes),
        links=links,
        error=story.error,
        is_server=True,
    )
    phases = _phases(story)
    for phase, following in zip(phases, [*phases[1:], None], strict=True):
        end_s = following.start_s if following else story.end_s
        yield Span(
            phase.name,
            *(story.ids.child(), phase.start_s, end_s),
            _describe(phase, "" if following else story.last_wait),
            events=[_event(record) for record in phase.records if record.reason],
            links=[link for record in phase.records for link in _links(record)],
        )


def _asked(job: Job) -> _Values:
    ask = job.ask
    optional: dict[str, str | float | None] = {
        "gen_ai.request.model": ask.model or (job.model.name if job.model else ""),
        "gen_ai.request.max_tokens": ask.max_tokens,
        "gen_ai.request.top_k": ask.top_k,
        "baton.tenant": ask.tenant,
        "baton.ttft_slo_ms": ask.ttft_slo_ms,
        "baton.tpot_slo_ms": ask.tpot_slo_ms,
        "baton.resumed": ask.resume is not None,
    }
    return {
        "rpc.system": "grpc",
        "rpc.service": "baton.v1.SchedulerService",
        "rpc.method": job.outbox.method,
        "gen_ai.operation.name": "chat" if ask.is_chat else "text_completion",
        "gen_ai.provider.name": "baton",
        "gen_ai.request.temperature": ask.temperature,
        "gen_ai.request.top_p": ask.top_p,
        "gen_ai.request.seed": ask.seed,
        "gen_ai.response.id": ask.request_id,
        "baton.priority": ask.priority,
        **{name: value for name, value in optional.items() if value},
    }


def _answered(job: Job, ending: Ending) -> _Values:
    values: _Values = {
        "rpc.grpc.status_code": ending.code.value[0],
        "gen_ai.usage.input_tokens": job.prompt_tokens,
        "gen_ai.usage.output_tokens": job.output_tokens,
    }
    if ending.finish_reason:
        values["gen_ai.response.finish_reasons"] = (_FINISH_REASONS[ending.finish_reason],)
    else:
        values["error.type"] = ending.code.name
    if job.model and (request := job.request):
        values["gen_ai.response.model"] = job.model.name
        values["baton.cached_tokens"] = request.cached_tokens
        values["baton.preemptions"] = request.preemptions
        if request.first_token_s is not None:
            values["baton.ttft_ms"] = (request.first_token_s - job.arrival_s) * 1000
    return values


def _phases(story: Story) -> list[_Phase]:
    phases = [_Phase(_QUEUE, story.start_s)]
    for record in story.history:
        last = phases[-1]
        if _begins_phase(record, last):
            preempted = isinstance(record.reason, Preempted)
            name = _PREEMPTION if preempted else _WORK.get(record.state, _QUEUE)
            last = _Phase(name, record.at_s)
            phases.append(last)
        last.records.append(record)
    return phases


def _begins_phase(record: Record, last: _Phase) -> bool:
    if isinstance(record.reason, Preempted):
        return True
    if record.state in _WORK:
        return last.name != _WORK[record.state] or last.records[-1].worker != record.worker
    # A preemption lasts until the victim runs again, through whichever states it waits in.
    return record.state is not State.ENDED and last.name not in (_QUEUE, _PREEMPTION)


def _describe(phase: _Phase, last_wait: str) -> _Values:
    values: _Values = {}
    if worker := next((record.worker for record in phase.records if record.worker), ""):
        values["baton.worker"] = worker
    if phase.name in _WORK.values():
        return values
    reasons = [record.reason for record in phase.records]
    said = next((str(reason) for reason in reversed(reasons) if reason), "none: it had room")
    values["baton.wait.reason"] = printable(last_wait or said)
    if reasons and isinstance(reasons[0], Preempted):
        values |= _preemption(reasons[0])
    return values


def _preemption(reason: Preempted) -> _Values:
    return {
        "baton.preemption.mode": str(reason.mode),
        "baton.preemption.winner.id": reason.winner.id,
        "baton.preemption.winner.priority": reason.winner.priority,
        "baton.preemption.short_blocks": reason.short_blocks,
        "baton.preemption.for_growth": reason.for_growth,
        **{f"baton.preemption.cost_ms.{mode}": ms for mode, ms in reason.costs_ms.items()},
    }


def _event(record: Record) -> tuple[float, str, Attributes]:
    reason = record.reason
    values = {"baton.state": str(record.state), "baton.reason": printable(str(reason))}
    if isinstance(reason, Wait):
        values["baton.wait.cause"] = str(reason.cause)
    return record.at_s, f"baton.{type(reason).__name__.lower()}", values


def _links(record: Record) -> Iterator[tuple[TraceIds, Attributes]]:
    others: Sequence[Other] = ()
    if isinstance(record.reason, Preempted):
        role, others = "winner", (record.reason.winner,)
    elif isinstance(record.reason, Displaced):
        role, others = "victim", record.reason.victims
    for other in others:
        if isinstance(other.tag, TraceIds):
            yield other.tag, {"baton.link": role, "gen_ai.response.id": other.id}
