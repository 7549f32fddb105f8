"""Changes a trace's rate, and fills in what it leaves open."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.config.settings import SettingError, Settings, option
from baton.workload.rows import TraceRow
from baton.workload.summary import arrival_rate


@dataclass(frozen=True, kw_only=True)
class ShapingSettings(Settings):
    """How fast a workload arrives, and the defaults for its requests."""

    rate: float | None = option(
        None, "Scale the arrivals to this many requests a second.", minimum=1e-4, maximum=1e9
    )
    speedup: float | None = option(
        None, "Or make them this many times faster.", minimum=1e-4, maximum=1e9
    )
    ttft_slo_ms: float = option(0.0, "TTFT target of requests that have none.", minimum=0)
    tpot_slo_ms: float = option(0.0, "TPOT target of requests that have none.", minimum=0)
    max_tokens: int | None = option(
        None, "max_tokens of requests that have none.", minimum=1, maximum=2**31 - 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rate and self.speedup:
            raise SettingError("give --rate or --speedup, not both")


def shape(
    rows: Sequence[TraceRow],
    settings: ShapingSettings,
    by_priority: Mapping[int, tuple[float, float]],
) -> list[TraceRow]:
    """A row's own TTFT and TPOT targets come first, then its priority's, then the flags."""

    def fill(row: TraceRow) -> TraceRow:
        ttft_slo_ms, tpot_slo_ms = by_priority.get(row.priority, (0.0, 0.0))
        return row._replace(
            ttft_slo_ms=row.ttft_slo_ms or ttft_slo_ms or settings.ttft_slo_ms,
            tpot_slo_ms=row.tpot_slo_ms or tpot_slo_ms or settings.tpot_slo_ms,
            max_tokens=row.max_tokens or settings.max_tokens,
        )

    rows = [fill(row) for row in rows]
    return at_rate(rows, settings.rate) if settings.rate else sped_up(rows, settings.speedup or 1)


def at_rate(rows: Sequence[TraceRow], rate_per_s: float) -> list[TraceRow]:
    """The same pattern of arrivals, stretched or squeezed to this mean rate."""
    return sped_up(rows, speedup_to(rows, rate_per_s))


def speedup_to(rows: Sequence[TraceRow], rate_per_s: float) -> float:
    if (rate := arrival_rate([row.arrival_s for row in rows])) is None:
        raise SettingError("all requests arrive at the same time, so there is no rate to scale")
    return rate_per_s / rate


def sped_up(rows: Sequence[TraceRow], speedup: float) -> list[TraceRow]:
    return [
        row._replace(
            arrival_s=row.arrival_s / speedup, think_ms=row.think_ms and row.think_ms / speedup
        )
        for row in rows
    ]
