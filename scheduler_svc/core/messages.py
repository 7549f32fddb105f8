"""What workers tell the core. These mirror worker.proto, where each field is explained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

from baton.costs import StepCosts, StepShape
from baton.decode_runs import DecodeRun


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
    GRAMMAR = auto()
    LOGIT_FILTERS = auto()
    EMBEDDINGS = auto()
    RENDERS = auto()


ORDINARY = frozenset({Feature.TOKENS})
RELAYED = frozenset({Feature.PASSTHROUGH, Feature.EMBEDDINGS})  # a passthrough needs one of these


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
    host_cache_blocks: int = 0
    max_host_cached_blocks: int = 0
    encoder_tokens: int = 0
    can_chunk: bool = True
    can_transfer: bool = True
    can_pause: bool = True
    can_cache: bool = True
    can_prefetch: bool = False
    can_cache_answers: bool = False
    can_cache_on_host: bool = False
    can_share: bool = False
    can_lend: bool = True
    can_evict: bool = False
    self_paced: bool = False
    features: frozenset[Feature] = ORDINARY
    adapters: frozenset[str] = frozenset()

    def host_cache_room(self, swapped_blocks: int = 0) -> int:
        blocks = self.host_cache_blocks + self.host_blocks - swapped_blocks
        return min(blocks, self.max_host_cached_blocks or blocks) * self.can_cache_on_host


class CachedBlocks(NamedTuple):
    """What a worker has when it joins."""

    device: Iterable[int] = ()
    host: Iterable[int] = ()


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
    stands_for: int = 1  # the steps of its report, of which it was the last


class BatchDone(NamedTuple):
    computed: Sequence[int]
    fresh: Sequence[int]


class Relayed(NamedTuple):
    attempt: int
    output_tokens: int
    piece: Any  # the driver's own, which comes back in the plan if it counts
    prompt_tokens: int = 0
    whole: bool | None = None  # if it begins a reply: whether that is not streamed


class Tier(StrEnum):
    DEVICE = auto()
    HOST = auto()


class BlocksCopied(NamedTuple):
    id: int
    blocks: int
    copied_blocks: int
    duration_ms: float
    error: str = ""


class CacheNews(NamedTuple):
    cleared: bool = False
    removed: Sequence[int] = ()
    stored: Sequence[int] = ()
    incomplete: bool = False


class Report(NamedTuple):
    step: Step | None = None
    batch: BatchDone | None = None
    attempts: Sequence[int] = ()
    token_ids: Sequence[int] = ()
    updates: Sequence[Update] = ()
    relayed: Sequence[Relayed] = ()
    runs: Sequence[DecodeRun] = ()
    cached_tokens: Mapping[int, int] = {}
    max_sequences: int = 0
    copies: Sequence[BlocksCopied] = ()
    cache: CacheNews | None = None
