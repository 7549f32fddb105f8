"""Why the core did what it did, as data. Spans and explanations are views of these records."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from scheduler_svc.core.state.lifecycle import State


class RequestRef(NamedTuple):
    """Another request, named without keeping it alive."""

    id: str
    priority: int
    tag: object

    def __str__(self) -> str:
        return f"{self.id} (priority {self.priority})"


class Cause(StrEnum):
    NO_WORKER = auto()
    BEHIND = auto()
    KV = auto()
    KV_FORECAST = auto()
    SLOTS = auto()
    DECODE_SLOTS = auto()
    BATCH_BUDGET = auto()
    CLAIMED = auto()
    HEADROOM = auto()
    QUOTA = auto()
    SUSPECT = auto()
    READER = auto()
    OFFLOAD = auto()
    PREFIX = auto()
    SESSION = auto()


_WAITS = {
    Cause.NO_WORKER: "no healthy worker can serve it",
    Cause.BEHIND: "behind {behind}",
    Cause.KV: "{worker} is short by {blocks} blocks",
    Cause.KV_FORECAST: "{worker} would be short by {blocks} blocks as its answers grow",
    Cause.SLOTS: "{worker} has no free sequence slot",
    Cause.DECODE_SLOTS: "every decode slot is spoken for",
    Cause.BATCH_BUDGET: "the next batch of {worker} is full",
    Cause.CLAIMED: "room is being freed for it on {worker}",
    Cause.HEADROOM: "it would be pinned, and {worker} keeps room for more urgent requests",
    Cause.QUOTA: "its tenant's KV quota is used up",
    Cause.SUSPECT: "workers died while running it, so it is kept apart from other such requests",
    Cause.READER: "its client is not reading",
    Cause.PREFIX: "{worker} has its prefix, and no room yet",
    Cause.OFFLOAD: "{worker} is saving another session's KV from the blocks that it would take",
    Cause.SESSION: "its session waits its turn, as the ones under way fill the cluster",
}


@dataclass(frozen=True, slots=True)
class Wait:
    cause: Cause
    worker: str = ""
    short_blocks: int = 0
    behind: RequestRef | None = None

    def __str__(self) -> str:
        words = _WAITS[self.cause]
        return words.format(worker=self.worker, blocks=self.short_blocks, behind=self.behind)


class Mode(StrEnum):
    PAUSE = auto()
    SWAP = auto()
    MOVE = auto()
    RECOMPUTE = auto()
    EVICT = auto()  # inside its engine, which keeps the request


@dataclass(frozen=True, slots=True)
class Preempted:
    """In a victim's history. With no blocks short, the winner lacked only a slot."""

    mode: Mode
    winner: RequestRef
    short_blocks: int
    costs_ms: Mapping[Mode, float]  # of each mode that was possible
    for_growth: bool = False  # the winner was already running, and could not grow
    worker: str = ""

    def __str__(self) -> str:
        lack = f"{self.short_blocks} blocks" if self.short_blocks else "a slot"
        return f"yielded by {self.mode} to {self.winner}, which lacked {lack}"


@dataclass(frozen=True, slots=True)
class Displaced:
    """In a winner's history."""

    victims: tuple[RequestRef, ...]
    short_blocks: int

    def __str__(self) -> str:
        return "displaced " + ", ".join(map(str, self.victims))


@dataclass(frozen=True, slots=True)
class Note:
    """Anything else that changed a request's course, such as a lost worker."""

    text: str

    def __str__(self) -> str:
        return self.text


class Miss(StrEnum):
    """Why more was computed than what a turn added."""

    FIRST_TURN = auto()
    CHANGED = auto()
    EVICTED = auto()
    SLOWER_TO_COPY = auto()
    COPY_FAILED = auto()


_MISSES = {
    Miss.FIRST_TURN: "no earlier turn is known",
    Miss.CHANGED: "the prompt departs from that of the last turn",
    Miss.EVICTED: "the last turn's KV was evicted, or lost with its worker",
    Miss.SLOWER_TO_COPY: "more was cached elsewhere, and computing it was quicker than a copy",
    Miss.COPY_FAILED: "a copy of its prefix failed, or found the blocks gone",
}


@dataclass(frozen=True, slots=True)
class Reused:
    """Where the KV of a prompt came from."""

    device_tokens: int
    host_tokens: int
    pulled_tokens: int
    pulled_from: tuple[str, ...]
    computed_tokens: int
    miss: Miss | None

    def __str__(self) -> str:
        parts = {
            "were on the device": self.device_tokens,
            "came from host memory": self.host_tokens,
            f"came from {' and '.join(self.pulled_from)}": self.pulled_tokens,
            "were computed": self.computed_tokens,
        }
        told = ", ".join(f"{tokens:,} {words}" for words, tokens in parts.items() if tokens)
        return f"of its prompt's tokens, {told}" + (f": {_MISSES[self.miss]}" if self.miss else "")


Reason = Wait | Preempted | Displaced | Reused | Note


class Record(NamedTuple):
    """From `at_s` on, the request was in `state`. A state repeats when there is a new reason."""

    at_s: float
    state: State
    worker: str
    reason: Reason | None
