"""A request, a worker, and an attempt, which is one placement of the first on the second.

They point at each other. `SchedulerState` changes a request, and a worker changes its attempts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from math import ceil, inf
from typing import Any, ClassVar, NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.copies import CacheCopy, Loading, Offloads
from scheduler_svc.core.cache.host_cache import HostCache
from scheduler_svc.core.cache.ledger import FreedBlocks, KvLedger
from scheduler_svc.core.cache.prefix_index import PrefixIndex
from scheduler_svc.core.cache.server_cache import ServerCache
from scheduler_svc.core.messages import CachedBlocks, Feature, Role, Step, UpdateKind, WorkerSpec
from scheduler_svc.core.prediction.answer_lengths import AnswerLengths
from scheduler_svc.core.prediction.growth import GrowthForecast
from scheduler_svc.core.prediction.slack import SlackCache
from scheduler_svc.core.prediction.timing import Timing
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.grant_state import GrantState
from scheduler_svc.core.state.reasons import Reason, Record
from scheduler_svc.core.state.request import BaseRequest

KEPT_RECORDS = 256
KEPT_STEPS = 4096


@dataclass(slots=True, eq=False, repr=False)
class Request(BaseRequest):
    """Adds where it is."""

    owner: Worker | None = None  # the engine whose own request it is, given by the submitter
    attempt: Attempt | None = None
    source: Attempt | None = None  # where its KV comes from during a transfer
    nominated: Worker | None = None  # where room is being freed for it

    @property
    def home(self) -> Worker | None:
        """The name under which policies may read `owner`."""
        return self.owner

    @property
    def unfilled_tokens(self) -> int:
        """Tokens that are expected to need a chunk that has not been ordered yet."""
        attempt = self.attempt
        return self.length - (max(attempt.ordered, attempt.reusable) if attempt else 0)

    @property
    def kv_tokens(self) -> int:
        """Tokens whose KV it has, or has had ordered."""
        attempt = self.attempt
        return 0 if attempt is None else self.length if attempt.prefilled else attempt.ordered

    def record(self, at_s: float, reason: Reason | None) -> None:
        worker = self.attempt.worker.name if self.attempt else ""
        if len(self.history) >= KEPT_RECORDS:
            del self.history[KEPT_RECORDS // 2]  # how it began and how it ended say the most
        self.history.append(Record(at_s, self.state, worker, reason))


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    """It is kept until its worker reports it gone."""

    id: int
    request: Request
    worker: Worker
    hashes: Sequence[int]
    decodes: bool  # it will decode here, and not be handed off
    started_s: float
    started_at_tokens: int  # of the answer
    waited_s: float = 0.0  # the request's, until then

    blocks: int = 0  # on the device, shared ones included
    host_blocks: int = 0
    has_slot: bool = False

    reusable: int = 0  # tokens that were cached, or another's to compute, when it was placed
    seeking: bool = False  # its prefix may yet be loaded, so it gets no chunk
    loading: Loading[Worker] | None = None
    ordered: int = 0  # where its next chunk starts
    computed: int = 0  # tokens of KV that its chunks are known to have left
    fresh: int = 0  # tokens that were computed and not cached
    chunks_in_flight: int = 0
    missed: bool = False  # a chunk was skipped, and so will be the others in flight
    encoded: int = 0  # leading encoder spans that need no more encoding
    prefilled: bool = False  # no chunks are left: it has its KV, or is fetching it
    prefetch_target: Worker | None = None  # where its finished blocks are sent ahead
    prefetched_blocks: int = 0
    ticket: bytes = b""  # with which another server takes its KV

    granted: int = 0
    revoked: int = 0  # a grant that was taken back, which tokens on their way may still use
    renew_at: int = 0  # from this output length on, its grant is running low
    check_at: int = 0  # and from this one, a token may be its last or be past the grant

    awaits: UpdateKind | None = None  # the confirmation of the last order
    leaving: bool = False  # its blocks are on their way back

    indexed_as: tuple[float, bool, bool] = (0.0, False, False)
    forecast_tokens: int = 0

    @property
    def current(self) -> bool:
        return self.request.attempt is self

    @property
    def released(self) -> bool:
        return self.awaits is UpdateKind.RELEASED

    @property
    def stopping(self) -> bool:
        """Whether its slot is on its way back."""
        return self.leaving or self.awaits is UpdateKind.PAUSED

    @property
    def granted_to_end(self) -> bool:
        return self.granted == self.request.limit - 1

    def rewind_if_missed(self) -> None:
        """Has its chunks ordered again from where they stopped, once none is in flight."""
        if self.missed and not self.chunks_in_flight:
            self.missed = False
            self.ordered = self.computed
            self.encoded = self.reusable = 0
            self.seeking = bool(self.hashes)

    @property
    def writes_unseen(self) -> bool:
        """A passthrough that is not streamed shows nothing until its end."""
        return self.request.ties and not self.request.tied

    def unseen_tokens(self, now_s: float) -> int:
        """What such an answer has probably written so far, going by its server's others."""
        if not self.writes_unseen:
            return 0
        tokens = (now_s - self.started_s) * 1e3 / self.worker.timing.answer.ms(1)
        return min(int(tokens), self.request.limit - self.request.length)


class Health(StrEnum):
    HEALTHY = auto()
    DRAINING = auto()
    STALLED = auto()


class Reservation(NamedTuple):
    """A slot and blocks that are being freed for one request, and belong to it."""

    blocks: int
    decodes: bool
    made_s: float


class Worker(ABC):
    """One epoch of a worker: its slots, its blocks, and indexes of the attempts that hold them.

    Its methods call `touch` when its load changes, and `replan` when a waiting request may have
    gained by that. What differs between kinds of worker is abstract here, and is in `core/workers`.
    """

    # The scheduler makes its batches, so it can be lent, and its decodes can be slowed.
    stepped: ClassVar[bool]

    def __init__(
        self,
        spec: WorkerSpec,
        settings: CoreSettings,
        answers: AnswerLengths,
        cached: CachedBlocks,
        prefixes: PrefixIndex[Worker],
        replan: Callable[[], None],
        touch: Callable[[Worker], None],
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.role = spec.role if spec.can_transfer else Role.MIXED
        self.health = Health.HEALTHY
        self.drained = False  # it has been told that it may stop
        # The longest sequence that it could hold alone.
        self.max_length = min(spec.context_tokens, spec.kv_blocks * spec.block_tokens)
        self.longest_chunk_tokens = max(1, int(settings.max_prompt_share * spec.batch_tokens))
        self.payload: Any = None  # the driver's own
        self.settings = settings
        self.answers = answers  # the model's, not only this worker's
        self._replan = replan
        self._touch = touch
        # KV moves between two workers if they have the same one. It never crosses weights.
        self.link = (self.stepped, spec.weights) if spec.can_transfer else None
        self.shares = spec.can_share and settings.prefix_pulls

        listeners = partial(prefixes.add, self), partial(prefixes.remove, self)
        self.kv = KvLedger(spec.kv_blocks, cached.device, *listeners)
        host_blocks = spec.host_cache_room() * settings.host_cache
        self.has_host_cache = host_blocks > 0
        self.host = HostCache(host_blocks, cached.host, self._compute_ms, *listeners)
        self.offloads = Offloads[Worker]()
        self.server_cache: ServerCache | None = None  # of a self-paced worker
        self.loads: dict[CacheCopy[Worker], None] = {}  # to its device
        self.avoided_until_s = -inf  # as the other end of a copy of cached blocks
        self.growth = GrowthForecast(settings.reserve_clip_tokens, spec.block_tokens)
        self.host_used = self.slots_used = self.reserved_blocks = 0
        self.reservations: dict[Request, Reservation] = {}

        # Dicts serve as sets with a stable order, which keeps a simulation reproducible.
        self.own: dict[Request, None] = {}  # the requests that it brought
        self.attempts: dict[int, Attempt] = {}
        self.prefilling: dict[Attempt, None] = {}
        self.decoding: dict[Attempt, None] = {}
        self.targeted: dict[Attempt, None] = {}  # those decodes that have a TPOT target
        self.stopping: dict[Attempt, None] = {}
        self.suspects: dict[Attempt, None] = {}
        self.with_logprobs: dict[Attempt, None] = {}
        self.pinning: dict[Attempt, None] = {}  # those that are pinned, or will be by their output
        self.holders: dict[float, int] = {}  # attempts that keep blocks, by `victim_priority`
        self.runners: dict[float, int] = {}  # attempts that keep a slot, likewise
        self.grants = GrantState[Attempt]()

        self.timing = Timing(spec)
        self.steps: deque[Step] = deque(maxlen=KEPT_STEPS)
        self.free_at_s = 0.0  # when the steps that it is known to have ahead of it end
        self.steps_ahead = 0  # how many those are
        self.plain_step_s = 0.0  # of the steps that then follow unasked, and may go unreported
        self.batches_in_flight = 0
        self.slack_cache = SlackCache()

    def __repr__(self) -> str:
        return f"<Worker {self.name}>"

    # What only reads

    @property
    def free_blocks(self) -> int:
        """Negative while reservations wait for blocks that are on their way back."""
        return self.kv.free - self.reserved_blocks

    @property
    def free_slots(self) -> int:
        return self.spec.max_sequences - self.slots_used - len(self.reservations)

    @property
    def nearly_full(self) -> bool:
        return (
            self.slots_used >= tuning.NEARLY_FULL * self.spec.max_sequences
            or self.kv.used >= tuning.NEARLY_FULL * self.kv.capacity
        )

    def next_batch_at(self, now_s: float) -> tuple[float, int]:
        """When a batch ordered now would start, and how many unreported steps come before it."""
        late_s = now_s + tuning.LAUNCH_LEAD_S - self.free_at_s
        if late_s <= 0 or not (self.plain_step_s and self.decoding):
            return max(now_s, self.free_at_s), self.steps_ahead
        steps = min(ceil(late_s / self.plain_step_s), self.settings.report_steps)
        return max(now_s, self.free_at_s + steps * self.plain_step_s), self.steps_ahead + steps

    def wait_ms(self, now_s: float) -> float:
        return (self.next_batch_at(now_s)[0] - now_s) * 1e3

    def load_wait_ms(self, source: Worker, now_s: float) -> float:
        """Its loads from one source go in turn."""
        ends_s = [each.due_s for each in self.loads if each.source is source]
        return (max([now_s, *ends_s]) - now_s) * 1e3

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.spec.block_tokens)

    def _compute_ms(self, first_block: int, stop_block: int) -> float:
        size = self.spec.block_tokens
        return self.timing.prefill_ms(first_block * size, stop_block * size)

    def serves(self, request: Request) -> bool:
        has_adapter = not request.adapter or request.adapter in self.spec.adapters
        return has_adapter and request.needs <= self.spec.features

    def pins(self, request: Request) -> bool:
        """Whether the request would hold its room here to its end, whoever else wanted it."""
        return not (self.stepped or self.spec.can_evict or request.whole) and request.ties

    def hashes_of(self, request: Request) -> Sequence[int]:
        shares = request.owner is self if request.owner else self.spec.can_cache
        return request.hashes(self.spec.block_tokens) if shares else ()

    def prefix_of(self, request: Request) -> Sequence[int]:
        """The hashes by which its cache is known, whether or not it shares blocks by them."""
        return self.hashes_of(request)

    def cached_tokens(self, request: Request) -> int:
        """The prefix that is believed to be on its device."""
        return self.kv.cached(self.hashes_of(request)) * self.spec.block_tokens

    @property
    def cached_blocks(self) -> int:
        return self.kv.cached_blocks

    def reusable_tokens(self, request: Request) -> int:
        """The prefix that is cached here, or that a request already here is going to compute."""
        hashes = self.hashes_of(request)
        return max(self.kv.cached(hashes), self.kv.held(hashes)) * self.spec.block_tokens

    def next_grant(self, request: Request) -> int:
        """A sequence's last token is never fed back, so it needs no KV."""
        return min(request.length + self.settings.grant_tokens, request.limit) - 1

    def blocks_to_start(self, request: Request, decodes: bool) -> int:
        """Its tokens and its first grant, less what it or others already hold here."""
        blocks = self.blocks_for(self.next_grant(request) if decodes else request.length)
        attempt = request.attempt
        if attempt and attempt.worker is self and attempt.blocks:
            return max(0, blocks - attempt.blocks)
        return blocks - self.kv.held(self.hashes_of(request))

    def has_victims_for(self, request: Request) -> bool:
        return max(self.holders, default=-inf) > self.settings.preemptible_above(
            request.preemptor_priority
        )

    def returning_slots(self) -> int:
        return sum(attempt.has_slot for attempt in self.stopping)

    def returning_blocks(self, keep: Sequence[int] = ()) -> FreedBlocks:
        freed = FreedBlocks(self.kv, keep)
        for attempt in self.stopping:
            if attempt.leaving and attempt.blocks:
                freed.add(attempt.hashes, attempt.blocks)
        return freed

    # Its slots, blocks and attempts

    def place(self, attempt_id: int, request: Request, decodes: bool, now_s: float) -> Attempt:
        hashes, written = self.hashes_of(request), len(request.output)
        attempt = Attempt(attempt_id, request, self, hashes, decodes, now_s, written)
        attempt.reusable = self.reusable_tokens(request)
        self.attempts[attempt_id] = attempt
        if request.suspect:
            self.suspects[attempt] = None
        if Feature.LOGPROBS in request.needs:
            self.with_logprobs[attempt] = None
        return attempt

    def occupy(self, attempt: Attempt, decodes: bool) -> None:
        """Gives it a slot, and the blocks for its tokens and for any first grant."""
        request = attempt.request
        self._hold(attempt, self.next_grant(request) if decodes else request.length)
        attempt.decodes, attempt.has_slot = decodes, True
        self.slots_used += 1
        self.reindex(attempt)

    def vacate(self, attempt: Attempt, *, blocks: bool) -> None:
        """Takes back its slot, and its device blocks if asked."""
        self.slots_used -= attempt.has_slot
        attempt.has_slot = False
        if blocks and attempt.blocks:
            self.kv.release(attempt.hashes, attempt.blocks)
            attempt.blocks = 0
        self.reindex(attempt)
        self._replan()

    def close(self, attempt: Attempt) -> None:
        """Forgets an attempt that the worker has let go of."""
        del self.attempts[attempt.id]
        self.suspects.pop(attempt, None)
        self.with_logprobs.pop(attempt, None)
        self._hold_on_host(attempt, 0)
        self.vacate(attempt, blocks=True)

    def set_leaving(self, attempt: Attempt, leaving: bool) -> None:
        attempt.leaving = leaving
        self.reindex(attempt)

    def reserve(self, request: Request, reservation: Reservation) -> None:
        self.reservations[request] = reservation
        self.reserved_blocks += reservation.blocks
        self._touch(self)

    def unreserve(self, request: Request) -> None:
        self.reserved_blocks -= self.reservations.pop(request).blocks
        self._touch(self)

    def reindex(self, attempt: Attempt) -> None:
        """Follows a change to an attempt, or to its request's `victim_priority`."""
        stopping = attempt.stopping
        holds, runs = attempt.blocks > 0 and not attempt.leaving, attempt.has_slot and not stopping
        if attempt.prefilled and attempt.decodes:
            self.slack_cache.stale = True
            if attempt.request.tpot_slo_ms:
                self.grants.targets_changed = True
                _set_member(self.targeted, attempt, runs)
        _set_member(self.stopping, attempt, stopping and attempt.id in self.attempts)
        _set_member(self.prefilling, attempt, runs and not attempt.prefilled)
        _set_member(self.decoding, attempt, runs and attempt.prefilled)
        if not self.stepped:
            _set_member(
                self.pinning, attempt, runs and attempt.decodes and self.pins(attempt.request)
            )
        if not runs:
            self.grants.forget(attempt)
        self._tally(*attempt.indexed_as, -1)
        attempt.indexed_as = (attempt.request.victim_priority, holds, runs)
        self._tally(*attempt.indexed_as, 1)
        if attempt.decodes:
            self._forecast(attempt, runs)
        self._touch(self)

    def _tally(self, priority: float, holds: bool, runs: bool, change: int) -> None:
        for counts, applies in ((self.holders, holds), (self.runners, runs)):
            if applies:
                counts[priority] = counts.get(priority, 0) + change
                if not counts[priority]:
                    del counts[priority]

    def _forecast(self, attempt: Attempt, growing: bool) -> None:
        limit, certain = attempt.request.limit, attempt.request.ignore_eos
        tokens = self.growth.tokens_to_go(limit, attempt.granted, certain) if growing else 0
        self.growth.tokens[certain] += tokens - attempt.forecast_tokens
        attempt.forecast_tokens = tokens

    def _hold(self, attempt: Attempt, tokens: int) -> None:
        blocks = self.blocks_for(tokens)
        if not attempt.blocks:
            self.kv.acquire(attempt.hashes, blocks)
        elif blocks > attempt.blocks:
            self.kv.grow(blocks - attempt.blocks)
        attempt.blocks = max(attempt.blocks, blocks)

    def _hold_on_host(self, attempt: Attempt, blocks: int) -> None:
        self.host_used += blocks - attempt.host_blocks
        attempt.host_blocks = blocks

    # Orders. Each is put into the next plan.

    @abstractmethod
    def start(self, attempt: Attempt) -> None:
        """Has a new attempt prefill, or pull the KV of its request's `source`."""

    @abstractmethod
    def grant(self, attempts: Sequence[Attempt], positions: list[int]) -> None:
        """Lets each decode up to its position, and gives it the blocks."""

    def revoke(self, attempt: Attempt) -> None:
        """Has it skip steps until its next grant. Only for a worker that can pause."""
        raise NotImplementedError

    @abstractmethod
    def order(self, attempt: Attempt, confirmation: UpdateKind) -> None:
        """Orders the pause, swap or release that is confirmed in this way."""

    # What else differs between kinds

    @abstractmethod
    def wants_prompt(self, request: Request, ahead: Sequence[Request], now_s: float) -> bool:
        """Whether it could begin the prompt at once, behind the others that it has."""

    @abstractmethod
    def is_idle(self, attempt: Attempt) -> bool:
        """Whether the attempt has its room, and is still kept waiting."""

    def unreported_tokens(self, attempt: Attempt, now_s: float) -> int:
        """What it has computed for the attempt that no tenant's share has been charged for."""
        return 0

    def unreported_share(self, attempt: Attempt) -> float:
        """The share of its time that goes to the attempt's prompt, where no batch tells that."""
        return 0.0


def _set_member(members: dict[Attempt, None], attempt: Attempt, belongs: bool) -> None:
    if belongs:
        members[attempt] = None
    else:
        members.pop(attempt, None)
