"""The figures of a run. A class is the requests of one priority, or of one priority and tenant."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from baton.workload.rows import RequestRecord, Run, TraceRow
from baton.workload.tiers import TierSummary, summarize_tiers

FINISHED = "finished"
TOO_LARGE = "too_large"

_ROUNDING_MS = 1e-6

T = TypeVar("T")
Pair = tuple[TraceRow, RequestRecord]


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class ClassSummary:
    name: str
    priority: int
    tenant: str | None  # None: the class has every tenant's requests
    requests: int
    finished: int
    met: int
    attainment: float | None  # the share that met its targets. None: there are no targets
    ttft_slo_ms: float | None  # 0: no target. None: it differs between requests
    tpot_slo_ms: float | None
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None
    total_ms: Percentiles | None
    preemptions: int


@dataclass(frozen=True)
class Failure:
    outcome: str
    requests: int
    first_index: int
    first_detail: str


@dataclass(frozen=True)
class SessionSummary:
    """Of the requests that name a session."""

    sessions: int
    turns: int
    always_met: int | None  # sessions with no turn that missed. None: there are no targets
    later_turns_hit_rate: float | None  # of the prompt tokens of all but each session's first


@dataclass(frozen=True)
class Summary:
    requests: int
    finished: int
    attainment: float | None  # of the worst class
    rate_per_s: float | None  # of arrivals. None: they all came at once
    all_done_s: float
    input_tokens: int  # of the requests that got a token
    output_tokens: int
    cached_tokens: int
    preemptions: int
    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None
    total_ms: Percentiles | None
    gap_ms: Percentiles | None
    classes: list[ClassSummary]
    failures: list[Failure]
    overload: str = ""  # why the cluster could not keep this rate up, if that is known
    tiers: Sequence[TierSummary] = ()
    sessions: SessionSummary | None = None

    def sustains(self, attainment: float) -> bool:
        """Whether it kept up, every class reached `attainment`, and all that can fit finished."""
        if self.overload or any(failure.outcome != TOO_LARGE for failure in self.failures):
            return False
        return self.attainment is None or self.attainment >= attainment - 1e-12

    def in_the_long_run(self) -> "Summary":
        """Under lasting overload the queue grows without end, so targets count as missed."""
        if not self.overload:
            return self
        classes = [replace(c, met=0, attainment=c.attainment and 0.0) for c in self.classes]
        return replace(self, attainment=self.attainment and 0.0, classes=classes)


def summarize(rows: Sequence[TraceRow], run: Run, by_tenant: bool = False) -> Summary:
    """Targets are the rows' own. See `shaping.shape` for those of a priority."""
    sessions = _sessions(rows, run)
    rows, records = counted(rows, run)
    classes = [_class(*item) for item in group_by_class(rows, records, by_tenant).items()]
    start_s = min((record.arrival_s for record in records), default=0.0)
    all_done_s = max((record.finish_s or start_s for record in records), default=0.0) - start_s
    finished = sum(group.finished for group in classes)
    output_tokens = sum(record.output_tokens for record in records)
    return Summary(
        requests=len(records),
        finished=finished,
        attainment=min((c.attainment for c in classes if c.attainment is not None), default=None),
        rate_per_s=arrival_rate([record.arrival_s for record in records]),
        all_done_s=all_done_s,
        input_tokens=sum(
            row.input_length for row, r in zip(rows, records, strict=True) if r.output_tokens
        ),
        output_tokens=output_tokens,
        cached_tokens=sum(record.cached_tokens for record in records),
        preemptions=sum(record.preemptions for record in records),
        requests_per_s=finished / all_done_s if all_done_s else 0.0,
        output_tokens_per_s=output_tokens / all_done_s if all_done_s else 0.0,
        ttft_ms=percentiles(known(map(ttft_ms, records))),
        tpot_ms=percentiles(known(map(tpot_ms, records))),
        total_ms=percentiles(known(map(total_ms, records))),
        gap_ms=percentiles(run.gaps_ms),
        classes=classes,
        failures=_failures(records),
        tiers=summarize_tiers(run.cache),
        sessions=sessions,
    )


def counted(rows: Sequence[TraceRow], run: Run) -> tuple[list[TraceRow], list[RequestRecord]]:
    """Those that arrived after the warm-up."""
    pairs = [p for p in zip(rows, run.records, strict=True) if p[1].arrival_s >= run.warm_up_s]
    return [row for row, _ in pairs], [record for _, record in pairs]


def group_by_class(
    rows: Sequence[TraceRow], records: Sequence[RequestRecord], by_tenant: bool
) -> dict[tuple[int, str | None], list[Pair]]:
    groups = defaultdict(list)
    for row, record in zip(rows, records, strict=True):
        groups[row.priority, row.tenant if by_tenant else None].append((row, record))
    return {key: groups[key] for key in sorted(groups)}


def arrival_rate(arrivals_s: Sequence[float]) -> float | None:
    span_s = max(arrivals_s, default=0) - min(arrivals_s, default=0)
    return len(arrivals_s) / span_s if span_s > 1e-9 else None


def ttft_ms(record: RequestRecord) -> float | None:
    if record.first_token_s is None:
        return None
    return (record.first_token_s - record.arrival_s) * 1000


def tpot_ms(record: RequestRecord) -> float | None:
    """The mean time of each token after the first."""
    first_s, finish_s = record.first_token_s, record.finish_s
    if record.outcome != FINISHED or first_s is None or finish_s is None:
        return None
    later = record.output_tokens - 1
    return (finish_s - first_s) * 1000 / later if later > 0 else None


def total_ms(record: RequestRecord) -> float | None:
    if record.outcome != FINISHED or record.finish_s is None:
        return None
    return (record.finish_s - record.arrival_s) * 1000


def meets_targets(row: TraceRow, record: RequestRecord) -> bool:
    return record.outcome == FINISHED and all(
        not target or (measured or 0) <= target + _ROUNDING_MS
        for measured, target in (
            (ttft_ms(record), row.ttft_slo_ms),
            (tpot_ms(record), row.tpot_slo_ms),
        )
    )


def has_targets(rows: Iterable[TraceRow]) -> bool:
    return any(row.ttft_slo_ms or row.tpot_slo_ms for row in rows)


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def percentiles(values: Sequence[float]) -> Percentiles | None:
    if not len(values):
        return None
    return Percentiles(*np.percentile(values, (50, 90, 99, 100)).tolist())


def _class(key: tuple[int, str | None], pairs: list[Pair]) -> ClassSummary:
    priority, tenant = key
    rows, records = [row for row, _ in pairs], [record for _, record in pairs]
    met = sum(meets_targets(*pair) for pair in pairs)
    only_tenant = _shared({row.tenant for row in rows})
    return ClassSummary(
        name=f"priority {priority}" + (f", {only_tenant}" if only_tenant else ""),
        priority=priority,
        tenant=tenant,
        requests=len(pairs),
        finished=sum(record.outcome == FINISHED for record in records),
        met=met,
        attainment=met / len(pairs) if has_targets(rows) else None,
        ttft_slo_ms=_shared({row.ttft_slo_ms for row in rows}),
        tpot_slo_ms=_shared({row.tpot_slo_ms for row in rows}),
        ttft_ms=percentiles(known(map(ttft_ms, records))),
        tpot_ms=percentiles(known(map(tpot_ms, records))),
        total_ms=percentiles(known(map(total_ms, records))),
        preemptions=sum(record.preemptions for record in records),
    )


def _sessions(rows: Sequence[TraceRow], run: Run) -> SessionSummary | None:
    named = [pair for pair in zip(rows, run.records, strict=True) if pair[0].session_id]
    seen, met, turns, later = set(), dict[tuple[str, str], bool](), 0, []
    for row, record in sorted(named, key=lambda pair: pair[1].arrival_s):
        session = row.tenant, row.session_id
        if record.arrival_s >= run.warm_up_s:
            turns += 1
            met[session] = met.get(session, True) and meets_targets(row, record)
            if session in seen and record.output_tokens:
                later.append((row.input_length, record.cached_tokens))
        seen.add(session)
    if not turns:
        return None
    hit_rate = sum(hit for _, hit in later) / sum(tokens for tokens, _ in later) if later else None
    always_met = sum(met.values()) if has_targets(row for row, _ in named) else None
    return SessionSummary(len(met), turns, always_met, hit_rate)


def _shared(values: set[T]) -> T | None:
    return values.pop() if len(values) == 1 else None


def _failures(records: Sequence[RequestRecord]) -> list[Failure]:
    failed = [record for record in records if record.outcome != FINISHED]
    first = {record.outcome: record for record in reversed(failed)}
    return [
        Failure(outcome, count, first[outcome].index, first[outcome].detail)
        for outcome, count in Counter(record.outcome for record in failed).most_common()
    ]
