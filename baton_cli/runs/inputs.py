"""Where a run's requests come from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from baton.config.settings import Settings, option
from baton.workload.reading import ReadingSettings, Trace, load_trace
from baton.workload.rows import Run, TraceRow
from baton.workload.shaping import ShapingSettings, shape
from baton.workload.summary import arrival_rate
from baton.workload.tables import count, figure
from scheduler_svc.core.settings import CoreSettings


@dataclass(frozen=True, kw_only=True)
class WorkloadSettings(Settings):
    """A trace, or the size of a workload to make up."""

    trace: Path | None = option(None, "Requests as JSONL or CSV. By default, they are generated.")
    requests: int | None = option(
        None,
        "How many: the same as --limit with a trace. Without one, 1,000 to simulate, 64 to bench.",
        minimum=1,
        maximum=10_000_000,
    )
    seed: int | None = option(
        None, "Seeds what is generated. By default 0, but `bench` sends new prompts every time."
    )


def shaped(
    rows: Sequence[TraceRow], shaping: ShapingSettings, core: CoreSettings
) -> list[TraceRow]:
    targets = {key: (t.ttft_slo_ms, t.tpot_slo_ms) for key, t in core.priorities.items()}
    return shape(rows, shaping, targets)


def describe(source: str, rows: Sequence[TraceRow]) -> str:
    rate = arrival_rate([row.arrival_s for row in rows])
    at_rate = f" at {figure(rate)} a second" if rate else ""
    return f"{source}, {count(len(rows), 'request')}{at_rate}"


def read(path: Path, requests: int | None, reading: ReadingSettings) -> Trace:
    return load_trace(path.expanduser(), replace(reading, limit=reading.limit or requests))


def generated(rows: list[TraceRow]) -> Trace:
    return Trace(rows, range(len(rows)))


def renumber(run: Run, indexes: Sequence[int]) -> None:
    """Makes each record's index its row's place in the file."""
    for record in run.records:
        record.index = indexes[record.index]
