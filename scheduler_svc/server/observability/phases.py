"""Cuts a request's life into phases, which are its spans and the lines of its explanation."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise

from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.reasons import Displaced, Mode, Note, Preempted, Reason, Record, Wait
from scheduler_svc.server.observability.snapshot import RequestSnapshot, Victim

QUEUE = "baton.queue"
PREFILL = "baton.prefill"
TRANSFER = "baton.transfer"
DECODE = "baton.decode"
PREEMPTION = "baton.preemption"
YIELD = "baton.yield"
RESTORE = "baton.restore"

_NAMES = {
    State.PREFILLING: PREFILL,
    State.TRANSFERRING: TRANSFER,
    State.DECODING: DECODE,
    State.RESTORING: RESTORE,
}
_MAKES_UP_FOR = {Mode.MOVE: TRANSFER, Mode.RECOMPUTE: PREFILL}

# A request learns why it waits at the next plan. So short a time is no wait of its own.
_NEXT_PLAN_S = 0.01


@dataclass(slots=True)
class Phase:
    name: str
    start_s: float
    reason: Reason | None = None  # with which it began
    worker: str = ""
    end_s: float = 0.0
    notes: list[Record] = field(default_factory=list)  # what else happened meanwhile
    victims: list[Victim] = field(default_factory=list)
    last_wait: str = ""  # of a wait that had not ended when the snapshot was taken
    parts: list[Phase] = field(default_factory=list)  # of a preemption, which they tile
    cost_ms: float = 0.0  # of a preemption: all that it took, less the waiting

    @property
    def duration_ms(self) -> float:
        return (self.end_s - self.start_s) * 1000

    @property
    def is_moment(self) -> bool:
        return not (self.reason or self.notes) and self.end_s - self.start_s < _NEXT_PLAN_S


def phases_of(snapshot: RequestSnapshot) -> list[Phase]:
    """They cover its time, with no gap and no overlap."""
    phases = _stretches(snapshot)
    if phases[-1].name == QUEUE:
        phases[-1].last_wait = snapshot.last_wait
    for victim in snapshot.victims:
        for phase in phases:
            if _made_room_in(phase, victim):
                phase.victims.append(victim)
                break
    return _nest_preemptions(phases)


def _stretches(snapshot: RequestSnapshot) -> list[Phase]:
    reason = Note(snapshot.pending_reason) if snapshot.pending_reason else None
    phases = [Phase(QUEUE, snapshot.arrival_s, reason)]
    for index, record in enumerate(snapshot.history):
        if record.state is State.ENDED:
            break
        last = phases[-1]
        name = _name(record, last)
        if index == 0 or _begins_phase(record, name, last):
            phases.append(Phase(name, record.at_s, record.reason, record.worker))
        elif record.reason:
            last.notes.append(record)
    for phase, following in pairwise(phases):
        phase.end_s = following.start_s
    phases[-1].end_s = snapshot.end_s
    return _merge_moments(phases)


def _name(record: Record, last: Phase) -> str:
    preempted = isinstance(record.reason, Preempted) or last.name == YIELD
    if record.state is State.YIELDING and preempted:
        return YIELD
    return _NAMES.get(record.state, QUEUE)


def _begins_phase(record: Record, name: str, last: Phase) -> bool:
    if name != last.name or isinstance(record.reason, Preempted):
        return True
    if name == QUEUE:
        return isinstance(record.reason, Wait | Displaced)
    return record.worker != last.worker


def _merge_moments(phases: list[Phase]) -> list[Phase]:
    merged = phases[:1]
    for phase in phases[1:]:
        last = merged[-1]
        both_wait = last.name == phase.name == QUEUE and not isinstance(phase.reason, Preempted)
        if both_wait and last.is_moment:
            phase.start_s, merged[-1] = last.start_s, phase
        elif both_wait and phase.is_moment:
            last.end_s = phase.end_s
        else:
            merged.append(phase)
    return merged


def _made_room_in(phase: Phase, victim: Victim) -> bool:
    if not phase.start_s <= victim.at_s <= phase.end_s:
        return False
    if victim.how.for_growth:
        return phase.worker == victim.how.worker
    return isinstance(phase.reason, Displaced) and victim.request in phase.reason.victims


def _nest_preemptions(phases: list[Phase]) -> list[Phase]:
    """A preemption lasts until its victim is at work again, through whatever it waits for."""
    nested: list[Phase] = []
    for phase in phases:
        if isinstance(reason := phase.reason, Preempted):
            nested.append(Phase(PREEMPTION, phase.start_s, reason, reason.worker, phase.start_s))
            phase.reason = None
        outer = nested[-1] if nested else None
        if not (outer and isinstance(outer.reason, Preempted)):
            nested.append(phase)
        elif phase.name in (QUEUE, YIELD, RESTORE):
            outer.parts.append(phase)
            outer.end_s = phase.end_s
            outer.cost_ms += phase.duration_ms * (phase.name != QUEUE)
        else:
            if phase.name == _MAKES_UP_FOR.get(outer.reason.mode):
                outer.cost_ms += phase.duration_ms
            nested.append(phase)
    return nested
