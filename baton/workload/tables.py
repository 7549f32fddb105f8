"""A result as plain text in rows, which the terminal and the report both show."""

from typing import NamedTuple

from rich.filesize import decimal

from baton.workload.results import PolicyResult, Result
from baton.workload.summary import ClassSummary, Percentiles, SessionSummary, Summary

_MAX_CLASSES = 40
_NONE = "-"


class Table(NamedTuple):
    headers: list[str]  # a line break parts a name from its unit
    rows: list[list[str]]


def figure(value: float | None) -> str:
    """At least three digits, and never an exponent."""
    if value is None:
        return _NONE
    return f"{value:,.{0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2}f}"


def percent(share: float | None) -> str:
    """Rounded down, so that a miss never reads as 90.0% or 100.0%."""
    return _NONE if share is None else f"{int(share * 1000 + 1e-9) / 10:.1f}%"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def class_table(summary: Summary) -> Table:
    headers = [
        "class",
        "requests",
        "targets, ms\nTTFT / TPOT",
        "met",
        "TTFT, ms\np50 / p90 / p99",
        "TPOT, ms\np50 / p90 / p99",
        "preempted",
    ]
    rows = [_class_row(group) for group in summary.classes[:_MAX_CLASSES]]
    if (more := len(summary.classes) - _MAX_CLASSES) > 0:
        rows.append([f"{more:,} more in --json"] + [""] * (len(headers) - 1))
    return Table(headers, rows)


def totals(summary: Summary) -> dict[str, str]:
    cached = summary.cached_tokens / summary.input_tokens if summary.input_tokens else None
    return {
        "Finished": f"{summary.finished:,}"
        + (f" of {summary.requests:,}" if summary.failures else ""),
        "All done after": f"{figure(summary.all_done_s)} s",
        "Requests a second": figure(summary.requests_per_s),
        "Output tokens a second": figure(summary.output_tokens_per_s),
        "p99 gap between tokens": f"{figure(summary.gap_ms.p99)} ms" if summary.gap_ms else _NONE,
        "Preemptions": f"{summary.preemptions:,}",
        "Prompt tokens from cache": percent(cached),
    } | _session_totals(summary.sessions)


def tier_table(summary: Summary) -> Table:
    headers = ["cache tier", "hits\nof prompt tokens", "mean size\ntokens", "capacity\ntokens"]
    rows = [
        [
            tier.name,
            percent(tier.hit_rate),
            *(_NONE if n is None else f"{n:,}" for n in (tier.mean_tokens, tier.capacity_tokens)),
            *map(_bytes, (tier.bytes_in, tier.bytes_out)),
        ]
        for tier in summary.tiers
    ]
    return Table([*headers, "moved in", "moved out"], rows)


def policy_table(result: Result) -> Table:
    rows = [_policy_cells(each) for each in result.policies]
    headers = [header for header in rows[0] if any(row[header] != _NONE for row in rows)]
    return Table(headers, [[row[header] for header in headers] for row in rows])


def findings(result: Result) -> list[str]:
    named = len(result.policies) > 1
    return [
        f"{p.policy}: {p.finding}" if named else p.finding for p in result.policies if p.finding
    ]


def problems(result: Result) -> list[str]:
    failures = [
        f"{count(failure.requests, 'request')} ended as {failure.outcome}. "
        f"The first has index {failure.first_index}: {failure.first_detail}"
        for failure in result.summary.failures
    ]
    if result.summary.overload:
        failures.append(
            f"The cluster cannot keep up {figure(result.summary.rate_per_s)} requests a second: "
            f"{result.summary.overload}. Targets that were met would be missed in a longer run."
        )
    return failures + result.warnings


def _session_totals(summary: SessionSummary | None) -> dict[str, str]:
    if summary is None:
        return {}
    totals = {
        "Sessions": f"{summary.sessions:,}",
        "Later turns from cache": percent(summary.later_turns_hit_rate),
    }
    if summary.always_met is not None:
        totals["Sessions always on target"] = f"{summary.always_met:,}"
    return totals


def _bytes(size: int | None) -> str:
    return _NONE if size is None else decimal(size)


def _class_row(group: ClassSummary) -> list[str]:
    targets = (group.ttft_slo_ms, group.tpot_slo_ms)
    return [
        group.name,
        f"{group.requests:,}",
        " / ".join("mixed" if ms is None else f"{ms:,.10g}" if ms else _NONE for ms in targets),
        percent(group.attainment),
        _spread(group.ttft_ms),
        _spread(group.tpot_ms),
        f"{group.preemptions:,}",
    ]


def _spread(ms: Percentiles | None) -> str:
    return " / ".join(map(figure, (ms.p50, ms.p90, ms.p99))) if ms else _NONE


def _policy_cells(policy: PolicyResult) -> dict[str, str]:
    summary, split = policy.summary, f"{policy.prefill} + {policy.decode}"
    return {
        "policy": policy.policy,
        "goodput\na second": figure(policy.goodput_per_s),
        "most\nagents": f"{policy.most_agents:,}" if policy.most_agents else _NONE,
        "GPUs\nprefill + decode": split if policy.gpus else _NONE,
        "met\nworst class": "overloaded" if summary.overload else percent(summary.attainment),
        "TTFT, ms\np50 / p90 / p99": _spread(summary.ttft_ms),
        "TPOT, ms\np50 / p90 / p99": _spread(summary.tpot_ms),
        "gap, ms\np99": figure(summary.gap_ms.p99 if summary.gap_ms else None),
        "all done\ns": figure(summary.all_done_s),
        "preempted": f"{summary.preemptions:,}",
    }
