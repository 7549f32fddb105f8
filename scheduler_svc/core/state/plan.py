"""What comes out of the core. The orders mirror worker.proto, where each field is explained."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.copies import Route
from scheduler_svc.core.messages import Tier, UpdateKind
from scheduler_svc.core.state.entities import Attempt, Request, Worker
from scheduler_svc.core.state.reasons import Preempted


class Place(NamedTuple):
    """The tokens are the request's prompt and the first `output_tokens` of its output."""

    attempt: int
    request: Request
    output_tokens: int
    block_hashes: Sequence[int]
    hand_off: bool = False
    awaits_pull: bool = False
    cache_answer: bool = False


class Chunk(NamedTuple):
    attempt: int
    start: int
    end: int
    encode: Sequence[int] = ()


class Batch(NamedTuple):
    chunks: Sequence[Chunk]


class Grants(NamedTuple):
    attempts: list[int]
    positions: list[int]


class Pull(NamedTuple):
    attempt: int
    source: Worker
    source_attempt: int
    end: int
    ticket: bytes = b""


class Prefetch(NamedTuple):
    source: Worker
    source_attempt: int
    first_block: int
    block_hashes: Sequence[int]


class CopyBlocks(NamedTuple):
    id: int
    block_hashes: Sequence[int]
    to: Tier
    source: Worker | None  # None: its own other tier


class ShareBlocks(NamedTuple):
    id: int
    block_hashes: Sequence[int]
    lifetime_ms: float


class DropBlocks(NamedTuple):
    block_hashes: Sequence[int]


class DemoteBlocks(NamedTuple):
    block_hashes: Sequence[int]


class Pause(NamedTuple):
    attempt: int


class SwapOut(NamedTuple):
    attempt: int


class SwapIn(NamedTuple):
    attempt: int


class Release(NamedTuple):
    attempt: int


class Run(NamedTuple):
    request: Request


class Evict(NamedTuple):
    request: Request


Command = Batch | Grants | Pull | Prefetch | Pause | SwapOut | SwapIn | Release | Run | Evict
CacheOrder = CopyBlocks | ShareBlocks | DropBlocks | DemoteBlocks
Order = Place | Command | CacheOrder


class Advance(NamedTuple):
    """Tokens that were added to the `output` of some requests, the same number for each."""

    requests: Sequence[Request]
    tokens_each: int
    token_ids: "array[int]"  # request by request


class Copy(NamedTuple):
    """A transfer or a swap that has ended. Its kind is PULLED, PULL_FAILED or one of SWAPPED_*."""

    kind: UpdateKind
    tokens: int
    duration_ms: float


class BlockCopy(NamedTuple):
    """A copy of cached blocks that has ended."""

    route: Route
    tokens: int
    bytes: int
    duration_ms: float
    complete: bool


@dataclass(slots=True)
class Plan:
    """All that the driver has to do since the last plan, in the order of the fields."""

    orders: dict[Worker, list[Order]] = field(default_factory=dict)
    advanced: list[Advance] = field(default_factory=list)
    relayed: list[tuple[Request, Any]] = field(default_factory=list)
    ended: list[Request] = field(default_factory=list)  # every request, exactly once
    drained: list[Worker] = field(default_factory=list)
    wake_at_s: float | None = None  # call `plan` again by then, even if nothing happens

    # What happened meanwhile, for whoever keeps statistics.
    began: list[Request] = field(default_factory=list)  # `first_token_s` was set
    preempted: list[tuple[Request, Preempted]] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    block_copies: list[BlockCopy] = field(default_factory=list)
    output_tokens: int = 0
    prefilled_tokens: int = 0  # computed, and not taken from a cache
    wasted_tokens: int = 0  # of KV that was given up, and is needed again


class PlanBuilder:
    """The next plan, and what has yet to be planned."""

    def __init__(self) -> None:
        self.plan = Plan()
        self.stale = False  # something happened that may let a waiting request start
        self.stepped: dict[Worker, None] = {}  # otherwise only these need grants and batches
        self.retries = False  # something has to wait until this plan has gone out
        self.offers = 0
        self._ran: set[Attempt] = set()

    def replan(self) -> None:
        self.stale = True

    def replan_later(self) -> None:
        self.retries = True

    def may_offer(self) -> bool:
        """Whether this plan may offer room to one more request."""
        self.offers += 1
        self.retries |= self.offers > tuning.OFFERS_A_PLAN
        return self.offers <= tuning.OFFERS_A_PLAN

    def take_stale(self) -> bool:
        stale, self.stale = self.stale, False
        return stale

    def order(self, worker: Worker, order: Order) -> None:
        self.plan.orders.setdefault(worker, []).append(order)

    def order_grants(self, worker: Worker, attempts: list[int], positions: list[int]) -> None:
        orders = self.plan.orders.get(worker)
        if orders and isinstance(last := orders[-1], Grants):
            last.attempts.extend(attempts)
            last.positions.extend(positions)
        else:
            self.order(worker, Grants(attempts, positions))

    def order_stop(self, attempt: Attempt, order: Order) -> None:
        """Also takes back any grant that has not been sent yet."""
        for earlier in self.plan.orders.get(attempt.worker, ()):
            while isinstance(earlier, Grants) and attempt.id in earlier.attempts:
                index = earlier.attempts.index(attempt.id)
                del earlier.attempts[index], earlier.positions[index]
        self.order(attempt.worker, order)

    def note_stepped(self, worker: Worker) -> None:
        self.stepped[worker] = None

    def note_ran(self, attempt: Attempt) -> None:
        self._ran.add(attempt)

    def can_evict(self, victims: Iterable[Attempt]) -> bool:
        """No plan both runs an attempt and evicts it. If it would, the next plan tries again."""
        able = self._ran.isdisjoint(victims)
        self.retries |= not able
        return able

    def forget(self, worker: Worker) -> None:
        self.plan.orders.pop(worker, None)
        self.stepped.pop(worker, None)

    def take(self) -> Plan:
        self.stepped.clear()
        self._ran.clear()
        self.stale, self.retries, self.offers = self.retries, False, 0
        plan, self.plan = self.plan, Plan()
        return plan
