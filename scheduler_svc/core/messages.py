"""What goes in and out of the core. These mirror worker.proto, where each field is explained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from baton.costs import StepCosts, StepShape

if TYPE_CHECKING:
    from scheduler_svc.core.reasons import Preempted
    from scheduler_svc.core.request import Request
    from scheduler_svc.core.worker import Worker


class ProtocolViolation(Exception):
    """A worker broke the protocol. Disconnect it with this message, and call `leave`."""


class Incompatible(Exception):
    """A worker cannot join beside the ones that are there."""


class Role(StrEnum):
    PREFILL = auto()
    DECODE = auto()
    MIXED = auto()


class Feature(StrEnum):
    """What a request may need, and a worker may offer."""

    TOKENS = auto()
    PASSTHROUGH = auto()
    LOGPROBS = auto()
    PENALTIES = auto()


ORDINARY = frozenset({Feature.TOKENS})


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    name: str
    role: Role
    weights: str
    context_tokens: int
    block_tokens: int
    kv_bytes_per_token: int
    kv_blocks: int
    max_sequences: int
    batch_tokens: int
    costs: StepCosts
    batches_in_flight: int = 2
    host_blocks: int = 0
    encoder_tokens: int = 0
    can_chunk: bool = True
    can_transfer: bool = True
    can_pause: bool = True
    can_cache: bool = True
    can_prefetch: bool = False
    can_lend: bool = True
    self_paced: bool = False
    features: frozenset[Feature] = ORDINARY
    adapters: frozenset[str] = frozenset()


class UpdateKind(StrEnum):
    RELEASED = auto()
    FINISHED = auto()
    FAILED = auto()
    PAUSED = auto()
    SWAPPED_OUT = auto()
    SWAPPED_IN = auto()
    PULLED = auto()
    PULL_FAILED = auto()
    PREFILLED = auto()


class OwnEvent(StrEnum):
    STARTED = auto()
    STOPPED = auto()
    FINISHED = auto()
    ABORTED = auto()


class Update(NamedTuple):
    attempt: int
    kind: UpdateKind
    duration_ms: float = 0.0
    copied_tokens: int = 0
    error: str = ""
    ticket: bytes = b""
    invalid: bool = False


class Step(NamedTuple):
    shape: StepShape
    duration_ms: float


class BatchDone(NamedTuple):
    computed: Sequence[int]
    fresh: Sequence[int]


class Relayed(NamedTuple):
    attempt: int
    output_tokens: int
    piece: Any  # the driver's own, which comes back in the plan if it counts


class Report(NamedTuple):
    step: Step | None = None
    batch: BatchDone | None = None
    attempts: Sequence[int] = ()
    token_ids: Sequence[int] = ()
    updates: Sequence[Update] = ()
    relayed: Sequence[Relayed] = ()


class Place(NamedTuple):
    """The tokens are the request's prompt and the first `output_tokens` of its output."""

    attempt: int
    request: Request
    output_tokens: int
    block_hashes: Sequence[int]
    hand_off: bool = False
    awaits_pull: bool = False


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


Order = Place | Batch | Grants | Pull | Prefetch | Pause | SwapOut | SwapIn | Release | Run | Evict


class Copy(NamedTuple):
    """A transfer or a swap that has ended. Its kind is PULLED, PULL_FAILED or one of SWAPPED_*."""

    kind: UpdateKind
    tokens: int
    duration_ms: float


@dataclass(slots=True)
class Plan:
    """All that the driver has to do since the last plan, in the order of the fields."""

    orders: dict[Worker, list[Order]] = field(default_factory=dict)
    advanced: list[Request] = field(default_factory=list)  # once for each new token in `output`
    relayed: list[tuple[Request, Any]] = field(default_factory=list)
    ended: list[Request] = field(default_factory=list)  # every request, exactly once
    drained: list[Worker] = field(default_factory=list)
    wake_at_s: float | None = None  # call `plan` again by then, even if nothing happens

    # What happened meanwhile, for whoever keeps statistics.
    began: list[Request] = field(default_factory=list)  # `first_token_s` was set
    preempted: list[tuple[Request, Preempted]] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    output_tokens: int = 0
    prefilled_tokens: int = 0  # computed, and not taken from a cache
    wasted_tokens: int = 0  # of KV that was given up, and is needed again
