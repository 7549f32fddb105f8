"""Every metric, defined once for Prometheus and for OTLP."""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial

Labels = tuple[str, ...]


class Kind(StrEnum):
    COUNTER = auto()
    GAUGE = auto()
    HISTOGRAM = auto()


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Kind
    labels: Labels
    help: str
    bounds: tuple[float, ...] = ()


# A counter or a gauge has one number. A histogram has a count for each bucket, and then its sum.
Readings = dict[Metric, dict[Labels, list[float]]]

ALL: list[Metric] = []


def _define(
    kind: Kind, name: str, labels: Labels, help: str, bounds: tuple[float, ...] = ()
) -> Metric:
    ALL.append(Metric(name, kind, labels, help, bounds))
    return ALL[-1]


_counter = partial(_define, Kind.COUNTER)
_gauge = partial(_define, Kind.GAUGE)
_histogram = partial(_define, Kind.HISTOGRAM)

_MODEL = ("model",)
_CLASS = ("model", "priority")
_TENANT = ("model", "priority", "tenant")
_WORKER = ("model", "role", "worker")
_COPY = ("model", "kind")
_ROUTE = ("model", "route")
_TIER = (*_WORKER, "tier")

_SHORT_S = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 5)
_LONG_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2, 3, 5, 10, 30, 60, 300)

WAITING = _gauge("baton_waiting_requests", _TENANT, "Live requests that wait for room.")
RUNNING = _gauge("baton_running_requests", _TENANT, "The other live requests.")
QUEUE_AGE = _gauge("baton_queue_age_seconds", _TENANT, "The longest of the present waits.")
REQUESTS = _counter("baton_requests_total", (*_TENANT, "status"), "Requests that have ended.")

TTFT = _histogram("baton_ttft_seconds", _CLASS, "Time to first token.", _LONG_S)
TPOT = _histogram("baton_tpot_seconds", _CLASS, "Mean time of an answer's later tokens.", _SHORT_S)
DURATION = _histogram("baton_request_seconds", _CLASS, "Time to a complete answer.", _LONG_S)
TARGETS = _counter(
    "baton_targets_total", (*_TENANT, "latency", "result"), "Latency targets met and missed."
)

PROMPT_TOKENS = _counter("baton_prompt_tokens_total", _TENANT, "Tokens of prefilled prompts.")
CACHED_TOKENS = _counter(
    "baton_cached_tokens_total", _TENANT, "Of those, the ones that were cached."
)
ANSWER_TOKENS = _counter("baton_answer_tokens_total", _TENANT, "Tokens of answers that have ended.")
PREFILLED_TOKENS = _counter("baton_prefilled_tokens_total", _MODEL, "Tokens computed in chunks.")
OUTPUT_TOKENS = _counter("baton_output_tokens_total", _MODEL, "Tokens sampled.")
WASTED_TOKENS = _counter(
    "baton_wasted_tokens_total", _MODEL, "Tokens whose KV was given up and is needed again."
)

PREEMPTIONS = _counter("baton_preemptions_total", (*_CLASS, "mode"), "Victims, by how they yield.")
TRANSFERS = _histogram("baton_transfer_seconds", _COPY, "Time of a KV pull or swap.", _SHORT_S)
TRANSFER_TOKENS = _counter("baton_transfer_tokens_total", _COPY, "Tokens of KV that they copied.")

CACHE_HITS = _counter(
    "baton_cache_hit_tokens_total", ("model", "tier"), "Cached prompt tokens, by where they were."
)
CACHE_MISSES = _counter(
    "baton_cache_misses_total", ("model", "reason"), "Turns that computed more than they added."
)
CACHE_SIZE = _gauge("baton_cache_tokens", _TIER, "Tokens whose KV a tier has.")
CACHE_CAPACITY = _gauge("baton_cache_capacity_tokens", _TIER, "Tokens that it has room for.")
CACHE_MOVED = _counter("baton_cache_moved_bytes_total", _ROUTE, "Cached KV that was copied.")
CACHE_COPIES = _histogram("baton_cache_copy_seconds", _ROUTE, "Time of such a copy.", _SHORT_S)
CACHE_SHORT_COPIES = _counter(
    "baton_cache_short_copies_total", _ROUTE, "Copies that failed, or found blocks gone."
)
SESSIONS = _gauge("baton_sessions", _MODEL, "Sessions that the scheduler remembers.")

READY = _gauge("baton_ready", _MODEL, "1 if its workers can serve a request from start to end.")
WORKERS = _gauge("baton_workers", ("model", "role", "health"), "Connected workers.")
WORKERS_WANTED = _gauge("baton_workers_wanted", ("model", "role"), "Workers that the load needs.")
KV_USED = _gauge("baton_kv_used_tokens", _WORKER, "KV that live requests hold or were granted.")
KV_CAPACITY = _gauge("baton_kv_capacity_tokens", _WORKER, "The size of a worker's KV pool.")
SEQUENCES = _gauge("baton_sequences", _WORKER, "Sequence slots in use.")
SEQUENCE_SLOTS = _gauge("baton_sequence_slots", _WORKER, "A worker's sequence slots.")

LOOP_LAG = _histogram(
    "baton_loop_lag_seconds", (), "How late the scheduler's timers are.", _SHORT_S
)
CPU = _counter("process_cpu_seconds_total", (), "The scheduler's CPU time.")
MEMORY = _gauge("process_resident_memory_bytes", (), "The scheduler's memory.")
