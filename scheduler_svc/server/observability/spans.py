"""A request's trace, as a view of its phases. docs/tracing.md describes the result."""

from collections.abc import Iterator

from baton.net.protocol import printable
from baton.telemetry.tracing import Attributes, Span, TraceIds, Value
from scheduler_svc.core.messages import Feature
from scheduler_svc.core.state.reasons import Displaced, Preempted, Reused, Wait
from scheduler_svc.server.observability.explain import why_it_waited
from scheduler_svc.server.observability.phases import QUEUE, Phase, phases_of
from scheduler_svc.server.observability.snapshot import RequestSnapshot
from scheduler_svc.server.requests.request import ServerRequest

ROOT = "baton.request"

_Values = dict[str, Value]
_Link = tuple[TraceIds, Attributes]


def request_attributes(request: ServerRequest) -> _Values:
    """What a trace says of a request, and its snapshot does not keep."""
    params, method = request.params, request.stream.method if request.stream else "Attach"
    call: _Values = {
        "rpc.system.name": "grpc",
        "rpc.system": "grpc",
        "rpc.service": f"baton.v1.{'Worker' if method == 'Attach' else 'Scheduler'}Service",
        "rpc.method": method,
        "gen_ai.operation.name": "chat" if params.is_chat else "text_completion",
        "gen_ai.provider.name": "baton",
    }
    model = request.model.name if request.model else ""
    optional: dict[str, Value | None] = {
        "gen_ai.request.model": params.model or model,
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.top_k": params.top_k,
        "gen_ai.request.presence_penalty": params.penalties.presence,
        "gen_ai.request.frequency_penalty": params.penalties.frequency,
        "gen_ai.conversation.id": params.session_id,
        "baton.batch_id": params.batch_id,
        "gen_ai.response.model": model if request.core_request else "",
    }
    if Feature.TOKENS in params.needs:  # how any other is sampled is between it and its engine
        call["gen_ai.request.temperature"] = params.temperature
        call["gen_ai.request.top_p"] = params.top_p
        call["gen_ai.request.seed"] = params.seed
    return call | _given(optional)


def build(snapshot: RequestSnapshot, attributes: _Values) -> Iterator[Span]:
    """The root, and children that tile its time."""
    phases = phases_of(snapshot)
    children = [span for phase in phases for span in _spans(phase, snapshot.ids, snapshot)]
    yield Span(
        ROOT,
        *(snapshot.ids, snapshot.arrival_s, snapshot.end_s, attributes | _answered(snapshot)),
        links=[link for child in children for link in child.links],
        error=snapshot.error,
        is_server=True,
    )
    yield from children


def _answered(snapshot: RequestSnapshot) -> _Values:
    assert snapshot.status is not None
    values: _Values = {
        "rpc.status_code": snapshot.status.code.name,
        "rpc.grpc.status_code": snapshot.status.code.value[0],
        "gen_ai.response.id": snapshot.request_id,
        "gen_ai.usage.input_tokens": snapshot.prompt_tokens,
        "gen_ai.usage.output_tokens": snapshot.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": snapshot.cached_tokens,
        "baton.priority": snapshot.priority,
        "baton.cached_tokens": snapshot.cached_tokens,
        "baton.preemptions": snapshot.preemptions,
    }
    if snapshot.status.finish_reason:
        values["gen_ai.response.finish_reasons"] = (snapshot.state,)
    else:
        values["error.type"] = snapshot.state
    optional: dict[str, Value | None] = {
        "baton.tenant": snapshot.tenant,
        "baton.ttft_slo_ms": snapshot.ttft_slo_ms,
        "baton.tpot_slo_ms": snapshot.tpot_slo_ms,
        "baton.ttft_ms": round(snapshot.ttft_ms or 0, 3),
        "baton.tpot_ms": round(snapshot.tpot_ms or 0, 3),
        "baton.missed": snapshot.missed,
        "baton.resumed": snapshot.resumed,
        "baton.observed": snapshot.observed,
        "session.id": snapshot.session_id,
    }
    return values | _given(optional) | (_sources(snapshot.reused) if snapshot.reused else {})


def _sources(reused: Reused) -> _Values:
    values: _Values = {
        "baton.cache.device_tokens": reused.device_tokens,
        "baton.cache.host_tokens": reused.host_tokens,
        "baton.cache.pulled_tokens": reused.pulled_tokens,
        "baton.cache.computed_tokens": reused.computed_tokens,
    }
    miss = reused.miss and str(reused.miss)
    return values | _given(
        {"baton.cache.pulled_from": reused.pulled_from, "baton.cache.miss": miss}
    )


def _spans(phase: Phase, parent: TraceIds, snapshot: RequestSnapshot) -> Iterator[Span]:
    values: _Values = {"baton.worker": phase.worker} if phase.worker else {}
    if isinstance(phase.reason, Preempted):
        values |= _preemption(phase.reason, phase.cost_ms)
    elif phase.name == QUEUE:
        values |= _wait(phase)
    if snapshot.observed:
        values["baton.observed"] = True
    ids = parent.child()
    events, links = list(_events(phase)), list(_links(phase))
    yield Span(phase.name, ids, phase.start_s, phase.end_s, values, events, links)
    for part in phase.parts:
        yield from _spans(part, ids, snapshot)


def _wait(phase: Phase) -> _Values:
    reason = phase.reason
    values: _Values = {"baton.wait.reason": why_it_waited(phase)}
    details: dict[str, Value | None] = {"baton.wait.last_reason": printable(phase.last_wait)}
    if isinstance(reason, Wait):
        details["baton.wait.cause"] = str(reason.cause)
        details["baton.wait.worker"] = reason.worker
        details["baton.wait.short_blocks"] = reason.short_blocks
        if reason.behind:
            values["baton.wait.behind.id"] = reason.behind.id
            values["baton.wait.behind.priority"] = reason.behind.priority
    elif isinstance(reason, Displaced):
        details["baton.wait.cause"] = "victims"
        details["baton.wait.short_blocks"] = reason.short_blocks
    else:
        details["baton.wait.cause"] = "other" if reason else "turn"
    return values | _given(details)


def _preemption(reason: Preempted, cost_ms: float) -> _Values:
    return {
        "baton.preemption.mode": str(reason.mode),
        "baton.preemption.winner.id": reason.winner.id,
        "baton.preemption.winner.priority": reason.winner.priority,
        "baton.preemption.short_blocks": reason.short_blocks,
        "baton.preemption.for_growth": reason.for_growth,
        "baton.preemption.cost_ms": round(cost_ms, 3),
        **{f"baton.preemption.predicted_ms.{m}": round(ms, 6) for m, ms in reason.costs_ms.items()},
    }


def _events(phase: Phase) -> Iterator[tuple[float, str, Attributes]]:
    for record in phase.notes:
        yield record.at_s, "baton.note", {"baton.reason": printable(str(record.reason))}
    for victim in phase.victims:
        values: _Values = {
            "baton.victim.mode": str(victim.how.mode),
            "baton.victim.id": victim.request.id,
            "baton.victim.priority": victim.request.priority,
        }
        yield victim.at_s, "baton.displaced", values


def _links(phase: Phase) -> Iterator[_Link]:
    role, others = "victim", [victim.request for victim in phase.victims]
    if isinstance(phase.reason, Displaced):
        others = list(phase.reason.victims)
    elif isinstance(phase.reason, Preempted):
        role, others = "winner", [phase.reason.winner]
    for other in others:
        if isinstance(other.tag, TraceIds) and other.tag.sampled:
            yield other.tag, {"baton.link": role, "gen_ai.response.id": other.id}


def _given(values: dict[str, Value | None]) -> _Values:
    return {name: value for name, value in values.items() if value}
