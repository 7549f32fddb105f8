"""A request's phases in plain words."""

from collections.abc import Iterator

from baton.durations import in_words
from baton.net.protocol import printable
from baton.v1 import insight_pb2 as pb
from scheduler_svc.core.state.reasons import Cause, Displaced, Mode, Preempted, Reused, Wait
from scheduler_svc.server.observability import phases
from scheduler_svc.server.observability.phases import Phase
from scheduler_svc.server.observability.snapshot import RequestSnapshot
from scheduler_svc.server.requests.pending import NO_WORKER, TOKENIZING

_WHOLE = "baton.request"
_NAMED_VICTIMS = 5
_RESUMED = "it had begun earlier, and what follows is from when it was resumed"
_OBSERVED = (
    "its engine only reports to Baton: what follows is what Baton ordered, "
    "and the engine did not enforce it"
)

# The core words its reasons in the present, for requests that still wait.
_PAST = {
    Cause.NO_WORKER: "no healthy worker could serve it",
    Cause.KV: "{0.worker} was short by {0.short_blocks} blocks",
    Cause.KV_FORECAST: "{0.worker} would have been short by {0.short_blocks} blocks "
    "as its answers grew",
    Cause.SLOTS: "{0.worker} had no free sequence slot",
    Cause.DECODE_SLOTS: "every decode slot was spoken for",
    Cause.BATCH_BUDGET: "the next batch of {0.worker} was full",
    Cause.CLAIMED: "room was being freed for it on {0.worker}",
    Cause.HEADROOM: "it would have been pinned, and {0.worker} kept room for more urgent requests",
    Cause.QUOTA: "its tenant's KV quota was used up",
    Cause.READER: "its client was not reading",
    Cause.OFFLOAD: "{0.worker} was saving another session's KV from the blocks that it would take",
    Cause.SESSION: "its session waited its turn, as the ones under way filled the cluster",
}
_PENDING_PAST = {
    TOKENIZING: "it was being tokenized",
    NO_WORKER: "no worker of its model had joined",
}
_DONE = {
    Mode.PAUSE: "paused",
    Mode.SWAP: "swapped out",
    Mode.MOVE: "moved",
    Mode.RECOMPUTE: "dropped",
    Mode.EVICT: "evicted",
}


def lines_of(snapshot: RequestSnapshot) -> Iterator[pb.StoryLine]:
    def line(span: str, start_s: float, end_s: float, text: str) -> pb.StoryLine:
        start_ms, duration_ms = (start_s - snapshot.arrival_s) * 1000, (end_s - start_s) * 1000
        return pb.StoryLine(start_ms=start_ms, duration_ms=duration_ms, span=span, text=text)

    if snapshot.observed:
        yield line(_WHOLE, snapshot.arrival_s, snapshot.arrival_s, _OBSERVED)
    if snapshot.resumed:
        yield line(_WHOLE, snapshot.arrival_s, snapshot.arrival_s, _RESUMED)
    first_prefill = True
    for outer in phases.phases_of(snapshot):
        for phase in (outer, *outer.parts):
            ongoing = snapshot.status is None and phase.end_s == snapshot.end_s
            if text := _sentence(phase, snapshot if first_prefill else None, ongoing):
                text = text if phase is outer else f"meanwhile {text}"
                text += _sources(phase)
                yield line(phase.name, phase.start_s, phase.end_s, text)
            first_prefill &= phase.name != phases.PREFILL
            for at_s, text in sorted(_asides(phase)):
                yield line(phase.name, at_s, at_s, text)
    if snapshot.status is not None:
        yield line(_WHOLE, snapshot.end_s, snapshot.end_s, _status(snapshot))


def why_it_waited(phase: Phase) -> str:
    reason = phase.reason
    if isinstance(reason, Displaced):
        return _displaced(phase, reason)
    if isinstance(reason, Wait) and reason.cause in _PAST:
        return _PAST[reason.cause].format(reason)
    if said := printable(str(reason or phase.last_wait)):
        return _PENDING_PAST.get(said, said)
    return "for the scheduler's next decision" if phase.is_moment else "its turn had not come"


def _sentence(phase: Phase, prompt_of: RequestSnapshot | None, ongoing: bool) -> str:
    took = in_words(phase.duration_ms) + (" so far" if ongoing else "")
    if isinstance(phase.reason, Preempted):
        return _preempted(phase, phase.reason, took)
    if phase.name == phases.QUEUE:
        now = printable(phase.last_wait)
        if ongoing and now:
            return f"waited {took}: {now}"
        changed = phase.reason and now not in ("", str(phase.reason))
        return f"waited {took}: {why_it_waited(phase)}" + (f"; at its end, {now}" * bool(changed))
    if phase.name == phases.PREFILL:
        if prompt_of is None:
            return f"prefilled again on {phase.worker}, {took}"
        cached = f" ({prompt_of.cached_tokens:,} cached)" * bool(prompt_of.cached_tokens)
        return f"prefilled {prompt_of.prompt_tokens:,} tokens{cached} on {phase.worker}, {took}"
    if phase.name == phases.TRANSFER:
        return f"its KV went to {phase.worker}, {took}"
    return f"decoded on {phase.worker}, {took}" if phase.name == phases.DECODE else ""


def _sources(phase: Phase) -> str:
    """Of the prompt that it finished, if there is more to say than that all was computed."""
    for *_, reason in phase.notes:
        if isinstance(reason, Reused) and (
            reason.miss or reason.device_tokens + reason.host_tokens + reason.pulled_tokens
        ):
            return f"; {printable(str(reason))}"
    return ""


def _preempted(phase: Phase, reason: Preempted, took: str) -> str:
    lack = f"{reason.short_blocks} blocks" if reason.short_blocks else "a slot"
    growing = " to grow" * reason.for_growth
    text = (
        f"yielded for {took} to {reason.winner}, which lacked {lack}{growing} on {reason.worker}: "
        f"it was {_DONE[reason.mode]}, at a cost of {in_words(phase.cost_ms)}"
    )
    predicted = ", ".join(f"{mode} {in_words(ms)}" for mode, ms in reason.costs_ms.items())
    return f"{text} (predicted: {predicted})" if predicted else text


def _displaced(phase: Phase, reason: Displaced) -> str:
    deeds = [
        next((_DONE[v.how.mode] for v in phase.victims if v.request == other), "displaced")
        + f" {other}"
        for other in reason.victims[:_NAMED_VICTIMS]
    ]
    if (more := len(reason.victims) - _NAMED_VICTIMS) > 0:
        deeds.append(f"and {more} more")
    if not phase.victims:
        return ", ".join(deeds)
    worker = phase.victims[0].how.worker
    if reason.short_blocks:
        lack = _PAST[Cause.KV].format(Wait(Cause.KV, worker, reason.short_blocks))
    else:  # only a preemption for a quota gives its victims a shortfall and its winner none
        cause = Cause.QUOTA if phase.victims[0].how.short_blocks else Cause.SLOTS
        lack = _PAST[cause].format(Wait(cause, worker))
    return f"{lack}; {', '.join(deeds)}"


def _asides(phase: Phase) -> Iterator[tuple[float, str]]:
    for record in phase.notes:
        if not isinstance(record.reason, Reused):
            yield record.at_s, printable(str(record.reason))
    for victim in phase.victims:
        if victim.how.for_growth:
            lack = f"lacked {victim.how.short_blocks} blocks to grow"
            yield victim.at_s, f"{lack}; {_DONE[victim.how.mode]} {victim.request}"


def _status(snapshot: RequestSnapshot) -> str:
    if (error := snapshot.error) is not None:
        return f"ended with {snapshot.state}: {error}"
    return f"finished ({snapshot.state}) with {snapshot.output_tokens:,} tokens"
