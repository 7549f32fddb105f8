"""The simulated runs that answer a user's question about one policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.costs import StepCosts
from baton.workload.results import Contender, Point
from baton.workload.rows import TraceRow
from baton.workload.shaping import at_rate
from baton.workload.summary import arrival_rate, has_targets, summarize
from baton.workload.tables import count, figure, percent
from baton_cli.runs.inputs import renumber
from baton_cli.runs.progress import note, progress
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.run import simulate
from scheduler_svc.sim.search import FleetSearch, RateSearch, Trial, work_s
from scheduler_svc.sim.settings import ClusterSettings

Answer = tuple[Trial, Contender]

_FLATTERING = 2.0
_USUAL_LOAD = 0.8  # of full batches, where targets often begin to be missed


@dataclass(frozen=True)
class Experiment:
    rows: Sequence[TraceRow]
    cluster: ClusterSettings
    core: CoreSettings
    costs: StepCosts
    attainment: float
    by_tenant: bool
    skipped: int  # rows of the file before these
    verbose: bool  # whether to say how each run went

    def once(self) -> Answer:
        trial = self._measure(self.rows, self.cluster.prefill, self.cluster.decode)
        return trial, self._contender(trial)

    def goodput(self) -> Answer:
        search = self._rate_search(self.cluster.prefill, self.cluster.decode)
        search.run()
        assert search.best
        passed, failed = search.passed_per_s, search.failed_per_s
        goal = f"{percent(self.attainment)} of every class meet their targets"
        if not passed:
            finding = (
                f"No goodput: not even at {figure(failed)} requests a second do {goal}. "
                "The targets are too tight for this profile, or requests do not fit."
            )
        elif failed == math.inf:
            finding = (
                f"Goodput is over {figure(passed)} requests a second: the trace is too short to "
                "overload this cluster. Use more requests or tighter targets."
            )
        else:
            finding = f"Goodput is {figure(passed)} requests a second, the most at which {goal}."
            if passed > _FLATTERING * (served := search.best.summary.requests_per_s):
                finding += (
                    f" But only {figure(served)} a second finished, so much of the work was done "
                    "after the last arrival. A longer trace may give a lower figure."
                )
        return search.best, replace(
            self._contender(search.best),
            curve=search.curve,
            goodput_per_s=passed or None,
            finding=finding,
        )

    def fewest_gpus(self, most: int) -> Answer:
        prefill_s, decode_s = work_s(self.rows, self.costs)
        search = FleetSearch(
            lambda prefill, decode: self._measure(self.rows, prefill, decode),
            prefill_share=prefill_s / (prefill_s + decode_s),
            attainment=self.attainment,
            least=1 if self.core.lending else 2,
            most=most,
        )
        span_s = max(row.arrival_s for row in self.rows)
        trial = search.run(math.ceil((prefill_s + decode_s) / (span_s + 1) / _USUAL_LOAD))
        goal = f"{percent(self.attainment)} of every class to meet their targets"
        if not trial.summary.sustains(self.attainment):
            finding = f"Even {most} GPUs (--max-gpus) are too few for {goal}."
            return trial, replace(self._contender(trial), finding=finding)
        gpus = trial.prefill + trial.decode
        split = f"{trial.prefill} prefill and {trial.decode} decode"
        finding = f"It takes {count(gpus, 'GPU')}, {split}, for {goal}."
        return trial, replace(self._contender(trial), gpus=gpus, finding=finding)

    def curve(self, trial: Trial, runs: int) -> list[Point]:
        """The trial, and more runs of its cluster around the rate at which it is full."""
        rate = arrival_rate([row.arrival_s for row in self.rows])
        if rate is None or not runs:
            return []
        search = self._rate_search(trial.prefill, trial.decode)
        if has_targets(self.rows):
            search.sketch(runs)
            points = search.curve
        else:
            rates = [search.guess_per_s * 1.5 * (step + 1) / runs for step in range(runs)]
            points = [Point(each, search.measure(each).summary) for each in rates]
        return sorted([Point(rate, trial.summary), *points], key=lambda point: point.rate_per_s)

    def _rate_search(self, prefill: int, decode: int) -> RateSearch:
        full_per_s = len(self.rows) * max(1, prefill + decode) / sum(work_s(self.rows, self.costs))
        return RateSearch(
            lambda rate: self._measure(at_rate(self.rows, rate), prefill, decode),
            guess_per_s=full_per_s * _USUAL_LOAD,
            attainment=self.attainment,
        )

    def _measure(self, rows: Sequence[TraceRow], prefill: int, decode: int) -> Trial:
        rate = arrival_rate([row.arrival_s for row in rows])
        label = f"Simulating {self.core.policy} on {prefill} + {decode} workers"
        label += f" at {figure(rate)} a second" if rate else ""
        cluster = replace(self.cluster, prefill=prefill, decode=decode)
        with progress(label, len(rows)) as advance:
            run = simulate(rows, cluster, self.core, advance)
        renumber(run, self.skipped)
        summary = summarize(rows, run, self.by_tenant)
        if self.verbose:
            met = summary.attainment
            note(f"{label}: {'done' if met is None else percent(met) + ' of the worst class met'}")
        return Trial(rows, prefill, decode, run, summary)

    def _contender(self, trial: Trial) -> Contender:
        return Contender(self.core.policy, trial.summary, trial.prefill, trial.decode)
