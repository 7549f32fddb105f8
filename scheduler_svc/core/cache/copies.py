"""Cached blocks that are on their way between tiers or workers, or are about to be."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Generic, NamedTuple, TypeVar

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.sessions import Session
from scheduler_svc.core.messages import Tier

T = TypeVar("T")  # a worker


def patience_ms(predicted_ms: float) -> float:
    """For how long others wait for a copy."""
    return max(tuning.LATE_COPY * predicted_ms, tuning.LEAST_LATE_COPY_MS)


class Route(StrEnum):
    LOAD = auto()  # from a worker's host memory to its device
    PULL = auto()  # from another worker to the device
    SAVE = auto()  # from a worker's device to its host memory
    SPILL = auto()  # from there to another worker's host memory


class Unsaved(NamedTuple):
    """The KV that a turn left on a device."""

    session: Session
    hashes: Sequence[int]
    released: int  # the ledger's count before that


@dataclass(slots=True, eq=False)
class CacheCopy(Generic[T]):
    source: T
    source_tier: Tier
    target: T
    target_tier: Tier
    hashes: Sequence[int]  # from the prompt's start
    first_block: int
    attempt: int = 0  # that a load is for
    saves: Unsaved | None = None
    id: int = 0
    due_s: float = 0.0
    late_s: float = 0.0  # from then on only its own request waits for it
    timeout_s: float = 0.0

    # Once it has ended.
    ended: bool = False
    complete: bool = False
    copied_tokens: int = 0

    @property
    def route(self) -> Route:
        if self.source is self.target:
            return Route.LOAD if self.target_tier is Tier.DEVICE else Route.SAVE
        return Route.PULL if self.target_tier is Tier.DEVICE else Route.SPILL

    def suits(self, hashes: Sequence[int], block: int) -> bool:
        """Whether it brings a prompt's next block, and is mostly of blocks that the prompt has."""
        middle = max(block, (self.first_block + len(self.hashes)) // 2)
        within = self.first_block <= block and middle < min(len(self.hashes), len(hashes))
        return within and self.hashes[middle] == hashes[middle]


@dataclass(slots=True)
class Loading(Generic[T]):
    """How an attempt gets the prefix that its device lacks."""

    loads: list[CacheCopy[T]] = field(default_factory=list)  # its own, and others' that it joined
    declined_blocks: int = 0  # so many were cached somewhere, and quicker to compute


@dataclass(slots=True)
class Offloads(Generic[T]):
    """What one device has that host memory should have before it is evicted."""

    unsaved: dict[Session, Unsaved] = field(default_factory=dict)  # oldest first
    unsaved_hashes: int = 0
    saves: dict[CacheCopy[T], Unsaved] = field(default_factory=dict)  # that are not late

    def add(self, entry: Unsaved) -> None:
        self.unsaved[entry.session] = entry
        entry.session.unsaved = True
        self.unsaved_hashes += len(entry.hashes)

    def take(self, session: Session) -> Unsaved | None:
        if entry := self.unsaved.pop(session, None):
            session.unsaved = False
            self.unsaved_hashes -= len(entry.hashes)
        return entry
