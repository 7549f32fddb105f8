"""A conversation, and one of its turns."""

from collections.abc import Sequence
from dataclasses import dataclass

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.return_times import Pause, ReturnTimes

Name = tuple[str, str]  # a tenant, and its id for a session


@dataclass(slots=True, eq=False)
class Session:
    """One line of turns. Several may have one id, as an agent and its sub-agents do."""

    tenant: str
    id: str
    idle_since_s: float
    kind: ReturnTimes
    gap_s: float = tuning.FIRST_GAP_S  # its usual time from the end of a turn to the next
    pause: Pause | None = None
    urgency: int = 0
    ttft_slo_ms: float = 0.0
    turns: int = 0
    live: int = 0  # turns that have not ended
    resident: int = 0  # those of them that have their prompts on a device
    deferred: int = 0  # and those that wait for the session to be let in
    unsaved: bool = False  # its last turn's KV is on a device only
    ended: bool = False
    has_own_id: bool = False  # when it began, its id was not known to be that of many others

    # Of its last prompt.
    blocks: int = 0
    marks: tuple[int, ...] = ()  # the hashes 1, 2, 4 and so on blocks before its end
    keys: tuple[int, ...] = ()  # the hashes by which a prompt that repeats it is recognised

    @property
    def name(self) -> Name:
        return (self.tenant, self.id)

    @property
    def proven(self) -> bool:
        """It is more than a lone request."""
        return self.has_own_id or self.turns > 1

    def shared_blocks(self, hashes: Sequence[int]) -> int:
        """At least how many a prompt shares with its last."""
        for back, mark in enumerate(self.marks):
            if (at := self.blocks - (1 << back)) < len(hashes) and hashes[at] == mark:
                return at + 1
        return 0

    @property
    def on_device(self) -> bool:
        """A device has a newer turn, which is yet to be saved."""
        return bool(self.resident) or (self.unsaved and not self.live)

    def wanted_in_s(self, now_s: float) -> float:
        if self.live > self.deferred:
            return 0.0
        if self.live:
            return tuning.ABANDONED_AFTER_S / 2
        return self.kind.wanted_in_s(now_s - self.idle_since_s, now_s)


@dataclass(slots=True)
class Turn:
    """A request's part in its session."""

    session: Session
    shared_blocks: int  # with the turn before, at least
    first: bool
    changed: bool  # it lacks much of the last prompt that had its id
    resident: bool = False
    deferred: bool = False
    counted: bool = False  # in the share of misses

    def set_deferred(self, deferred: bool) -> None:
        self.session.deferred += deferred - self.deferred
        self.deferred = deferred

    def set_resident(self, resident: bool) -> None:
        self.session.resident += resident - self.resident
        self.resident = resident
