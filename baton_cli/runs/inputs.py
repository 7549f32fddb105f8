"""Where a run's requests come from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from baton.config.settings import SettingError, Settings, option
from baton.workload.agents import MAX_TURNS, TPOT_SLO_MS, TTFT_SLO_MS, Agents, AgentSettings
from baton.workload.reading import ReadingSettings, Trace, load_trace
from baton.workload.rows import TraceRow
from baton.workload.script import with_think_times
from baton.workload.shaping import ShapingSettings, shape
from baton_cli.runs.workload import Workload
from scheduler_svc.core.settings import CoreSettings

_WARM_UP_SHARE = 0.4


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
    closed_loop: bool = option(
        False, "A turn waits for the one before it in its session, and then for its think time."
    )
    duration_s: float | None = option(
        None,
        "Send nothing after this long. For generated agents, 1,200 to simulate and 120 to bench.",
        minimum=1e-3,
        maximum=1e8,
    )
    warm_up_s: float | None = option(
        None,
        "Do not count what arrives before this. For generated agents, 40% of the duration.",
        minimum=0,
        maximum=1e8,
    )


@dataclass(frozen=True)
class Inputs:
    """The settings that together say what a run sends."""

    settings: WorkloadSettings
    agents: AgentSettings
    shaping: ShapingSettings
    reading: ReadingSettings
    core: CoreSettings

    @property
    def requests(self) -> int | None:
        return self.reading.limit or self.settings.requests

    def read(self, path: Path) -> Workload:
        trace = load_trace(path.expanduser(), replace(self.reading, limit=self.requests))
        return self._of_trace(path.name, trace)

    def generated(self, source: str, rows: list[TraceRow]) -> Workload:
        return self._of_trace(source, Trace(rows, range(len(rows))))

    def check_agents(self, count: int, usual_duration_s: float) -> None:
        others = {
            "--trace": self.settings.trace,
            "--requests or --limit": self.requests,
            "--rate or --speedup": self.shaping.rate or self.shaping.speedup,
        }
        if given := [flags for flags, value in others.items() if value]:
            raise SettingError(
                f"generated agents take no {given[0]}; "
                "their load follows from --agents, --think-s and --duration-s"
            )
        duration_s, _ = self._agents_times_s(usual_duration_s)
        if count > self.agents.most_agents(duration_s):
            raise SettingError(
                f"--agents times --duration-s over --think-s must be at most {MAX_TURNS:,}, "
                f"not {count * duration_s / self.agents.think_s:,.0f}"
            )

    def generated_agents(
        self, count: int, most_tokens: int, usual_duration_s: float, name: str = "agent"
    ) -> Workload:
        """`most_tokens` is the longest request that the cluster takes."""
        self.check_agents(count, usual_duration_s)
        duration_s, warm_up_s = self._agents_times_s(usual_duration_s)
        [row] = self._shaped([TraceRow(0, 1, 1)])
        template = row._replace(
            ttft_slo_ms=row.ttft_slo_ms or TTFT_SLO_MS, tpot_slo_ms=row.tpot_slo_ms or TPOT_SLO_MS
        )
        seed, context_tokens = self.settings.seed or 0, self.agents.context_within(most_tokens)
        agents = Agents(self.agents, context_tokens, seed, warm_up_s / 2, template, name)
        source = f"with a context of {context_tokens:,} (seed {seed})"
        closed = self.settings.closed_loop
        return Workload(source, Trace([], ()), closed, duration_s, warm_up_s, agents).of(count)

    def _agents_times_s(self, usual_duration_s: float) -> tuple[float, float]:
        duration_s = self.settings.duration_s or usual_duration_s
        if (warm_up_s := self.settings.warm_up_s) is None:
            warm_up_s = _WARM_UP_SHARE * duration_s
        _check_warm_up(warm_up_s, duration_s)
        return duration_s, warm_up_s

    def _of_trace(self, source: str, trace: Trace) -> Workload:
        closed, duration_s = self.settings.closed_loop, self.settings.duration_s or math.inf
        _check_warm_up(warm_up_s := self.settings.warm_up_s or 0.0, duration_s)
        # Think times come first, so that targets from flags do not change the workload.
        rows = with_think_times(trace.rows) if closed else trace.rows
        trace = replace(trace, rows=self._shaped(rows))
        if closed and not any(row.session_id for row in trace.rows):
            remark = "No request has a session_id, so --closed-loop changed nothing."
            trace, closed = replace(trace, warnings=[*trace.warnings, remark]), False
        if not closed:
            trace, duration_s = _cut(trace, warm_up_s, duration_s), math.inf
        return Workload(source, trace, closed, duration_s, warm_up_s)

    def _shaped(self, rows: Sequence[TraceRow]) -> list[TraceRow]:
        targets = {key: (t.ttft_slo_ms, t.tpot_slo_ms) for key, t in self.core.priorities.items()}
        return shape(rows, self.shaping, targets)


def _check_warm_up(warm_up_s: float, duration_s: float) -> None:
    if warm_up_s >= duration_s:
        raise SettingError(
            f"--warm-up-s must be less than the --duration-s of {duration_s:g}, not {warm_up_s:g}"
        )


def _cut(trace: Trace, warm_up_s: float, duration_s: float) -> Trace:
    """Done once, so that a search plays the same requests at every rate."""
    places = [place for place, row in enumerate(trace.rows) if row.arrival_s < duration_s]
    rows = [trace.rows[place] for place in places]
    if (last_s := max(row.arrival_s for row in rows)) < warm_up_s:
        raise SettingError(f"--warm-up-s is {warm_up_s:g}, and nothing arrives after {last_s:g} s")
    return replace(trace, rows=rows, indexes=[trace.indexes[place] for place in places])
