"""One epoch of a worker, and the attempts that it holds."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from scheduler_svc.core.ledger import Freeing, KvLedger
from scheduler_svc.core.lengths import AnswerLengths
from scheduler_svc.core.messages import Chunk, Feature, Role, Step, UpdateKind, WorkerSpec
from scheduler_svc.core.request import Request
from scheduler_svc.core.reserve import Reserve
from scheduler_svc.core.timing import Timing

if TYPE_CHECKING:
    from scheduler_svc.core.pace import Pace

KEPT_STEPS = 4096


class Health(StrEnum):
    HEALTHY = auto()
    DRAINING = auto()
    STALLED = auto()


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    """One placement of a request. It stays on the books until its worker reports it gone."""

    id: int
    request: Request
    worker: Worker
    hashes: Sequence[int]
    decodes: bool  # it will decode here, and not be handed off

    started_s: float = 0.0
    started_at_tokens: int = 0  # of the answer
    waited_s: float = 0.0  # the request's, until then

    blocks: int = 0  # on the device, shared ones included
    host_blocks: int = 0
    has_slot: bool = False

    reusable: int = 0  # tokens that were cached, or another's to compute, when it was placed
    ordered: int = 0  # where its next chunk starts
    computed: int = 0  # tokens of KV that its chunks are known to have left
    fresh: int = 0  # tokens that were computed and not cached
    chunks_in_flight: int = 0
    missed: bool = False  # a chunk was skipped, and so will be the others in flight
    encoded: int = 0  # leading encoder spans that need no more encoding
    filled: bool = False  # no chunks are left: it has its KV, or is fetching it
    heir: Worker | None = None  # where its finished blocks are sent ahead
    sent_blocks: int = 0
    ticket: bytes = b""  # with which another self-paced worker takes its KV

    granted: int = 0
    revoked: int = 0  # a grant that was taken back, which tokens on their way may still use
    watch_at: int = 0  # from this output length on, a token needs more than relaying

    awaits: UpdateKind | None = None  # the confirmation of the last order
    leaving: bool = False  # its blocks are on their way back

    counted: tuple[float, bool, bool] = (0.0, False, False)  # see Worker.recount
    reserved: int = 0  # see Reserve

    @property
    def current(self) -> bool:
        return self.request.attempt is self

    @property
    def released(self) -> bool:
        return self.awaits is UpdateKind.RELEASED

    @property
    def writes_unseen(self) -> bool:
        """A passthrough that is not streamed shows nothing until its end."""
        return Feature.PASSTHROUGH in self.request.needs and not self.request.committed

    def unseen_tokens(self, now_s: float) -> int:
        """What such an answer has probably written so far, going by its server's others."""
        if not self.writes_unseen:
            return 0
        tokens = (now_s - self.started_s) * 1e3 / self.worker.timing.answer.ms(1)
        return min(int(tokens), self.request.limit - self.request.length)

    @property
    def stopping(self) -> bool:
        """Whether its slot is on its way back."""
        return self.leaving or self.awaits is UpdateKind.PAUSED


class Claim(NamedTuple):
    """A slot and blocks that are being freed for one request, and belong to it."""

    blocks: int
    decodes: bool
    made_s: float


class PendingBatch(NamedTuple):
    chunks: Sequence[tuple[Attempt, Chunk]]
    predicted_ms: float


class Worker:
    def __init__(
        self, spec: WorkerSpec, clip_tokens: int, answers: AnswerLengths, cached: Iterable[int]
    ) -> None:
        self.spec = spec
        self.name = spec.name
        self.role = spec.role if spec.can_transfer else Role.MIXED
        self.health = Health.HEALTHY
        # The longest sequence that it could hold alone.
        self.max_length = min(spec.context_tokens, spec.kv_blocks * spec.block_tokens)
        self.payload: Any = None  # the driver's own

        self.kv = KvLedger(spec.kv_blocks, cached)
        self.host_used = 0
        self.slots_used = 0
        self.reserve = Reserve(clip_tokens, spec.block_tokens)
        self.claims: dict[Request, Claim] = {}
        self.claimed_blocks = 0
        self.own: dict[Request, None] = {}  # the requests that it brought

        # Dicts serve as sets with a stable order, which keeps a simulation reproducible.
        self.attempts: dict[int, Attempt] = {}
        self.prefilling: dict[Attempt, None] = {}
        self.decoding: dict[Attempt, None] = {}
        self.stopping: dict[Attempt, None] = {}
        self.renewing: dict[Attempt, None] = {}  # running low on grant
        self.starving: list[Attempt] = []  # of those, the ones that wait for a free block
        self.eased: dict[Attempt, float] = {}  # slowed to their targets, with their next turn
        self.aside: dict[Attempt, None] = {}  # sitting out for a more urgent request
        self.aside_for: Attempt | None = None  # if that is a prompt in a hurry
        self.aside_until_s = 0.0
        self.targets_changed = False  # among its decodes
        self.suspects: dict[Attempt, None] = {}
        self.with_logprobs: dict[Attempt, None] = {}
        self.holders: dict[float, int] = {}  # attempts that keep blocks, by standing
        self.runners: dict[float, int] = {}  # attempts that keep a slot, by standing

        self.answers = answers  # the model's, not only this worker's
        self.timing = Timing(spec)
        self.steps: deque[Step] = deque(maxlen=KEPT_STEPS)
        self.batches: deque[PendingBatch] = deque()
        self.batches_done = 0
        self.free_at_s = 0.0  # when a batch ordered now would start
        self.steps_ahead = 0  # steps that run before then
        self.pace: Pace | None = None  # a cache, see pace.py
        self.pace_changed = True
        self.pace_measured_s = 0.0

        self.owed_since_s: dict[object, float] = {}  # see health.py
        self.stalls = 0
        self.barred_until_s = 0.0
        self.drain_asked = False
        self.drain_done = False

    def __repr__(self) -> str:
        return f"<Worker {self.name}>"

    @property
    def free_blocks(self) -> int:
        """Negative while claims wait for blocks that are on their way back."""
        return self.kv.free - self.claimed_blocks

    @property
    def free_slots(self) -> int:
        return self.spec.max_sequences - self.slots_used - len(self.claims)

    @property
    def takes_batch(self) -> bool:
        return len(self.batches) < self.spec.batches_in_flight and not self.spec.self_paced

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.spec.block_tokens)

    def serves(self, request: Request) -> bool:
        has_adapter = not request.adapter or request.adapter in self.spec.adapters
        return has_adapter and request.needs <= self.spec.features

    def hashes_of(self, request: Request) -> Sequence[int]:
        shares = request.home is self if request.home else self.spec.can_cache
        return request.hashes(self.spec.block_tokens) if shares else ()

    def reusable_tokens(self, request: Request) -> int:
        """The prefix that is cached here, or that a request already here is going to compute."""
        hashes = self.hashes_of(request)
        return max(self.kv.cached(hashes), self.kv.pinned(hashes)) * self.spec.block_tokens

    def returning_slots(self) -> int:
        return sum(attempt.has_slot for attempt in self.stopping)

    def returning_blocks(self, keep: Sequence[int] = ()) -> Freeing:
        freeing = Freeing(self.kv, keep)
        for attempt in self.stopping:
            if attempt.leaving and attempt.blocks:
                freeing.add(attempt.hashes, attempt.blocks)
        return freeing

    def forget(self) -> None:
        """Drops what is large once it has left, as a cycle may keep the rest around for long."""
        self.steps.clear()
        self.batches.clear()
        self.kv = KvLedger(0)

    def recount(self, attempt: Attempt) -> None:
        """Brings the indexes above up to date. Call it after any change to an attempt."""
        present, stopping = attempt.id in self.attempts, attempt.stopping
        holds = attempt.blocks > 0 and not attempt.leaving
        if attempt.filled and attempt.decodes:
            self.pace_changed = True
            self.targets_changed |= attempt.request.tpot_slo_ms > 0
        runs = attempt.has_slot and not stopping
        _set_member(self.stopping, attempt, present and stopping)
        _set_member(self.prefilling, attempt, runs and not attempt.filled)
        _set_member(self.decoding, attempt, runs and attempt.filled)
        if not runs:
            self.renewing.pop(attempt, None)
            self.eased.pop(attempt, None)
            self.aside.pop(attempt, None)
        if not present:
            self.suspects.pop(attempt, None)
            self.with_logprobs.pop(attempt, None)

        self._tally(*attempt.counted, -1)
        attempt.counted = (attempt.request.standing, holds, runs)
        self._tally(*attempt.counted, 1)
        self.reserve.update(attempt, runs and attempt.decodes)

    def _tally(self, standing: float, holds: bool, runs: bool, change: int) -> None:
        for counts, applies in ((self.holders, holds), (self.runners, runs)):
            if applies:
                counts[standing] = counts.get(standing, 0) + change
                if not counts[standing]:
                    del counts[standing]


def _set_member(members: dict[Attempt, None], attempt: Attempt, belongs: bool) -> None:
    if belongs:
        members[attempt] = None
    else:
        members.pop(attempt, None)
