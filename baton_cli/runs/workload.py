"""What a run sends, in a form that can be played again at another load."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from baton.workload.agents import Agents
from baton.workload.reading import Trace
from baton.workload.rows import TraceRow
from baton.workload.script import Played, Progress, Script, closed_loop, open_loop
from baton.workload.shaping import sped_up, speedup_to
from baton.workload.summary import FINISHED, arrival_rate
from baton.workload.tables import count, figure
from baton_cli.runs.progress import progress


@dataclass(frozen=True)
class Workload:
    source: str
    trace: Trace  # of generated agents, the turns that an open loop sends
    closed_loop: bool = False
    duration_s: float = math.inf
    warm_up_s: float = 0.0
    generator: Agents | None = None
    agents: int | None = None

    def of(self, agents: int) -> "Workload":
        assert self.generator
        rows = self.generator.rows(agents, self.duration_s)
        return replace(self, trace=Trace(rows, range(len(rows))), agents=agents)

    def at_rate(self, rate_per_s: float) -> "Workload":
        speedup = speedup_to(self.trace.rows, rate_per_s)
        trace = replace(self.trace, rows=sped_up(self.trace.rows, speedup))
        return replace(self, trace=trace, warm_up_s=self.warm_up_s / speedup)

    def script(self) -> Script:
        if self.closed_loop and self.generator and self.agents:
            return Script(self.generator.callers(self.agents), self.duration_s, self.warm_up_s)
        loop = closed_loop if self.closed_loop else open_loop
        return Script(loop(self.trace.rows, self.trace.indexes), self.duration_s, self.warm_up_s)

    @contextlib.contextmanager
    def progress(self, label: str) -> Iterator[Progress]:
        if self.duration_s == math.inf:
            with progress(f"{label}, requests", len(self.trace.rows)) as advance:
                yield lambda ended, _: advance(ended)
        else:
            with progress(f"{label}, seconds", total := math.ceil(self.duration_s)) as advance:
                yield lambda _, now_s: advance(min(total, int(now_s)))

    def describe(self, rows: Sequence[TraceRow]) -> str:
        """`rows` are those that were sent."""
        agents = f"{count(self.agents, 'generated agent')} " if self.agents else ""
        rate = arrival_rate([row.arrival_s for row in rows])
        return "".join(
            [
                f"{agents}{self.source}, {count(len(rows), 'request')}",
                f" at {figure(rate)} a second" if rate else "",
                " in a closed loop" if self.closed_loop else "",
                f", counted from {figure(self.warm_up_s)} s" if self.warm_up_s else "",
            ]
        )

    def warnings(self, played: Played) -> list[str]:
        found, run = list(self.trace.warnings), played.run
        if self.warm_up_s and not run.warm_up_s:
            found.append("Nothing was sent after the warm-up, so the warm-up is counted.")
        early = (record for record in run.records if record.arrival_s < run.warm_up_s)
        if failed := [record for record in early if record.outcome != FINISHED]:
            found.append(
                f"{count(len(failed), 'request')} of the warm-up did not finish. "
                f"The first has index {failed[0].index}: {failed[0].detail}"
            )
        return found
