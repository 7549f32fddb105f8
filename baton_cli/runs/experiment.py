"""The simulated runs that answer a user's question about one policy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from baton.costs import StepCosts
from baton.workload.results import Point, PolicyResult
from baton.workload.rows import TraceRow
from baton.workload.script import Script, open_loop
from baton.workload.shaping import at_rate
from baton.workload.summary import Summary, arrival_rate, summarize
from baton.workload.tables import count, figure, percent
from baton_cli.runs.progress import note, progress
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.capacity import least_work, overload
from scheduler_svc.sim.run import play
from scheduler_svc.sim.search import FleetSearch, Trial, highest_rate
from scheduler_svc.sim.settings import ClusterSettings

Conclusion = tuple[Trial, PolicyResult]

_FIRST_STEP = 1.4
_PRECISION = 1.02
_ROUGH_PRECISION = 1.25
_USUAL_LOAD = 0.8  # of full batches, where targets often begin to be missed


@dataclass
class RunsAtRates:
    """What a search for a rate has measured."""

    measure: Callable[[float], Trial]
    guess_per_s: float
    attainment: float
    summaries: dict[float, Summary] = field(default_factory=dict)  # by rate
    best: Trial | None = None  # the last that passed or, while none has, the last

    def passes(self, rate_per_s: float) -> bool:
        trial = self.measure(rate_per_s)
        self.summaries[rate_per_s] = trial.summary
        passed = trial.summary.sustains(self.attainment)
        if passed or not (self.best and self.best.summary.sustains(self.attainment)):
            self.best = trial
        return passed


@dataclass(frozen=True)
class Experiment:
    rows: Sequence[TraceRow]
    cluster: ClusterSettings
    core: CoreSettings
    costs: StepCosts
    attainment: float
    by_tenant: bool
    indexes: Sequence[int]  # of the rows in their file
    verbose: bool  # whether to say how each run went

    def once(self) -> Conclusion:
        trial = self._measure(self.rows, self.cluster.prefill, self.cluster.decode)
        return trial, self._policy_result(trial)

    def goodput(self) -> Conclusion:
        runs = self._runs_at_rates(self.cluster.prefill, self.cluster.decode)
        passed = highest_rate(runs.passes, runs.guess_per_s, _PRECISION, _FIRST_STEP)
        assert runs.best
        goal = f"{percent(self.attainment)} of every class meet their targets"
        if not passed:
            finding = (
                f"No goodput: not even at {figure(min(runs.summaries))} requests a second do "
                f"{goal}. The targets are too tight for this profile, or requests do not fit."
            )
        else:
            finding = (
                f"Goodput is {figure(passed)} requests a second, the most at which the cluster "
                f"keeps up and {goal}."
            )
        return runs.best, replace(
            self._policy_result(runs.best),
            curve=_curve(runs.summaries),
            goodput_per_s=passed or None,
            finding=finding,
        )

    def fewest_gpus(self, most: int) -> Conclusion:
        prefill_s, decode_s, _ = least_work(self.rows, self.cluster, self.costs)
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
            finding = f"Even {most} GPUs (--max-gpus) are too few to keep up, and for {goal}."
            return trial, replace(self._policy_result(trial), finding=finding)
        gpus = trial.prefill + trial.decode
        split = f"{trial.prefill} prefill and {trial.decode} decode"
        finding = f"It takes {count(gpus, 'GPU')}, {split}, for {goal}."
        return trial, replace(self._policy_result(trial), gpus=gpus, finding=finding)

    def curve(self, trial: Trial, extra_runs: int) -> list[Point]:
        """The trial, and more runs of its cluster around the rate at which it is full."""
        rate = trial.summary.rate_per_s
        if rate is None or not extra_runs:
            return []
        runs = self._runs_at_rates(trial.prefill, trial.decode)
        highest_rate(runs.passes, runs.guess_per_s, _ROUGH_PRECISION, _FIRST_STEP, extra_runs)
        for done in range(len(runs.summaries), extra_runs):
            lowest, highest = min(runs.summaries), max(runs.summaries)
            runs.passes(lowest / _FIRST_STEP if done % 2 else highest * _FIRST_STEP)
        return _curve(runs.summaries | {rate: trial.summary})

    def _runs_at_rates(self, prefill: int, decode: int) -> RunsAtRates:
        work_s = least_work(self.rows, self.cluster, self.costs).mixed_s
        return RunsAtRates(
            lambda rate: self._measure(at_rate(self.rows, rate), prefill, decode),
            guess_per_s=_USUAL_LOAD * len(self.rows) * max(1, prefill + decode) / work_s,
            attainment=self.attainment,
        )

    def _measure(self, rows: Sequence[TraceRow], prefill: int, decode: int) -> Trial:
        rate = arrival_rate([row.arrival_s for row in rows])
        label = f"Simulating {self.core.policy} on {prefill} + {decode} workers"
        label += f" at {figure(rate)} a second" if rate else ""
        cluster = replace(self.cluster, prefill=prefill, decode=decode)
        with progress(label, len(rows)) as advance:
            script = Script(open_loop(rows, self.indexes))
            rows, run = play(script, cluster, self.core, lambda ended, _: advance(ended))
        summary = replace(
            summarize(rows, run, self.by_tenant),
            overload=overload(rows, run, cluster, self.costs, self.core.lending),
        )
        if self.verbose:
            note(f"{label}: {_verdict(summary)}")
        return Trial(rows, prefill, decode, run, summary)

    def _policy_result(self, trial: Trial) -> PolicyResult:
        return PolicyResult(self.core.policy, trial.summary, trial.prefill, trial.decode)


def _curve(summaries: dict[float, Summary]) -> list[Point]:
    return [Point(rate, summaries[rate].in_the_long_run()) for rate in sorted(summaries)]


def _verdict(summary: Summary) -> str:
    if summary.overload:
        return "it cannot keep up"
    met = summary.attainment
    return "done" if met is None else f"{percent(met)} of the worst class met"
