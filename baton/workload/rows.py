"""What goes into a run, and what comes out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

HASH_BLOCK_TOKENS = 512  # as in Mooncake's traces


class TraceRow(NamedTuple):
    """One request of a trace. Each of `hash_ids` stands for `hash_block_tokens` of its prompt.

    Any that reach past the prompt stand for its answer.
    """

    arrival_s: float
    input_length: int
    output_length: int  # where the answer really ends, which the scheduler is not told
    hash_ids: Sequence[int] = ()
    max_tokens: int | None = None
    ignore_eos: bool = False
    priority: int = 0
    tenant: str = ""
    ttft_slo_ms: float = 0.0
    tpot_slo_ms: float = 0.0
    hash_block_tokens: int = HASH_BLOCK_TOKENS
    session_id: str = ""
    ends_session: bool = False
    think_ms: float | None = None  # from the end of the turn before until this one is sent


@dataclass(slots=True)
class RequestRecord:
    """What its client saw. `index` is its place among the rows that the run was given."""

    index: int
    arrival_s: float
    outcome: str = ""
    detail: str = ""  # what went wrong, unless the outcome is "finished"
    first_token_s: float | None = None
    finish_s: float | None = None
    output_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    host_tokens: int = 0  # of the cached, those that were loaded from its worker's host memory
    pulled_tokens: int = 0  # and those that came from another worker


class StepMark(NamedTuple):
    start_s: float
    end_s: float
    decodes: int
    chunk_tokens: int
    kv_share: float  # of the worker's blocks, in use


class PreemptionMark(NamedTuple):
    at_s: float
    worker: str
    mode: str
    victim: str
    winner: str


class CacheSize(NamedTuple):
    """Tokens of KV on all workers at one moment. A device's include those of running requests."""

    device: int
    device_capacity: int
    host: int
    host_capacity: int


@dataclass(slots=True)
class CacheUse:
    """What the cache did after the warm-up."""

    prompt_tokens: Counter[str] = field(default_factory=Counter)  # device, host, pulled, computed
    copied_bytes: Counter[str] = field(default_factory=Counter)  # load, pull, save, spill
    sizes: list[tuple[CacheSize, float]] = field(default_factory=list)  # and the seconds of each


@dataclass(slots=True)
class Run:
    records: list[RequestRecord]
    gaps_ms: Sequence[float] = ()  # between the events that bring each answer's tokens
    steps: dict[str, list[StepMark]] = field(default_factory=dict)  # by worker
    preemptions: list[PreemptionMark] = field(default_factory=list)
    warm_up_s: float = 0.0  # requests that arrive earlier are not counted, nor are earlier gaps
    cache: CacheUse | None = None  # None: a live cluster would not say
