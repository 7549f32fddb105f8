"""The simulated runs that answer a user's question about one policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from baton.costs import StepCosts
from baton.workload.results import Point, PolicyResult
from baton.workload.summary import Summary, arrival_rate, summarize
from baton.workload.tables import count, figure, percent
from baton_cli.runs.progress import note
from baton_cli.runs.workload import Workload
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
class RunsAtLoads:
    """What a search has measured. A load is a rate or, given `most_agents`, a number of agents."""

    measure: Callable[[float], Trial]
    guess: float
    attainment: float
    most_agents: int | None = None
    summaries: dict[float, Summary] = field(default_factory=dict)  # by load
    best: Trial | None = None  # the last that passed or, while none has, the last

    def passes(self, load: float) -> bool:
        if self.most_agents:
            load = min(max(round(load), 1), self.most_agents)
        if load not in self.summaries:
            trial = self.measure(load)
            self.summaries[load] = trial.summary
            if self._sustains(trial) or not self._sustains(self.best):
                self.best = trial
        return self.summaries[load].sustains(self.attainment)

    def curve(self) -> list[Point]:
        return [
            Point(summary.rate_per_s or 0.0, summary.in_the_long_run(), int(load))
            if self.most_agents
            else Point(load, summary.in_the_long_run())
            for load, summary in sorted(self.summaries.items())
        ]

    def _sustains(self, trial: Trial | None) -> bool:
        return trial is not None and trial.summary.sustains(self.attainment)


@dataclass(frozen=True)
class Experiment:
    workload: Workload
    cluster: ClusterSettings
    core: CoreSettings
    costs: StepCosts
    attainment: float
    by_tenant: bool
    verbose: bool  # whether to say how each run went

    def once(self) -> Conclusion:
        trial = self._measure(self.workload, self.cluster.prefill, self.cluster.decode)
        return trial, self._policy_result(trial)

    def goodput(self) -> Conclusion:
        runs = self._runs_at_loads(self.cluster.prefill, self.cluster.decode)
        passed = highest_rate(runs.passes, runs.guess, _PRECISION, _FIRST_STEP)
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
            curve=runs.curve(),
            goodput_per_s=passed or None,
            finding=finding,
        )

    def most_agents(self) -> Conclusion:
        runs = self._runs_at_loads(self.cluster.prefill, self.cluster.decode)
        highest_rate(runs.passes, runs.guess, _PRECISION, _FIRST_STEP)
        assert runs.best and runs.best.agents
        agents, goal = runs.best.agents, f"{percent(self.attainment)} of turns meet their targets"
        passed = runs.best.summary.sustains(self.attainment)
        if not passed:
            finding = (
                f"Not even with {count(agents, 'agent')} do {goal}. They are too tight for this "
                "profile, or the run is so short that the first turns, with no cache, count."
            )
        elif agents == runs.most_agents:
            finding = f"Even with {count(agents, 'agent')}, the most that can be tried, {goal}."
        else:
            finding = (
                f"The cluster carries {count(agents, 'agent')}, the most at which it keeps up "
                f"and {goal}."
            )
        return runs.best, replace(
            self._policy_result(runs.best),
            curve=runs.curve(),
            most_agents=agents if passed else None,
            finding=finding,
        )

    def fewest_gpus(self, most: int) -> Conclusion:
        rows = self.workload.trace.rows
        prefill_s, decode_s, _ = least_work(rows, self.cluster, self.costs)
        search = FleetSearch(
            lambda prefill, decode: self._measure(self.workload, prefill, decode),
            prefill_share=prefill_s / (prefill_s + decode_s),
            attainment=self.attainment,
            least=1 if self.core.lending else 2,
            most=most,
        )
        span_s = max(row.arrival_s for row in rows)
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
        """The trial, and more runs of its cluster around the load at which it is full."""
        rate = None if self.workload.closed_loop else _rate(self.workload)
        if not (extra_runs and (load := trial.agents or rate)):
            return []
        runs = self._runs_at_loads(trial.prefill, trial.decode)
        if load == runs.guess:  # the first run is this trial
            runs.summaries[load], extra_runs = trial.summary, extra_runs + 1
        highest_rate(runs.passes, runs.guess, _ROUGH_PRECISION, _FIRST_STEP, extra_runs)
        for done in range(len(runs.summaries), extra_runs):
            lowest, highest = min(runs.summaries), max(runs.summaries)
            runs.passes(lowest / _FIRST_STEP if done % 2 else highest * _FIRST_STEP)
        runs.summaries[load] = trial.summary
        return runs.curve()

    def _runs_at_loads(self, prefill: int, decode: int) -> RunsAtLoads:
        workload, rows = self.workload, self.workload.trace.rows
        if workload.generator and workload.agents:
            return RunsAtLoads(
                lambda agents: self._measure(workload.of(int(agents)), prefill, decode),
                guess=workload.agents,
                attainment=self.attainment,
                most_agents=workload.generator.settings.most_agents(workload.duration_s),
            )
        work_s = least_work(rows, self.cluster, self.costs).mixed_s
        return RunsAtLoads(
            lambda rate: self._measure(workload.at_rate(rate), prefill, decode),
            guess=_USUAL_LOAD * len(rows) * max(1, prefill + decode) / work_s,
            attainment=self.attainment,
        )

    def _measure(self, workload: Workload, prefill: int, decode: int) -> Trial:
        label = f"Simulating {self.core.policy} on {prefill} + {decode} workers"
        if workload.agents:
            label += f" with {count(workload.agents, 'agent')}"
        elif not workload.closed_loop and (rate := _rate(workload)):
            label += f" at {figure(rate)} a second"
        cluster = replace(self.cluster, prefill=prefill, decode=decode)
        with workload.progress(label) as advance:
            rows, run = play(workload.script(), cluster, self.core, advance)
        summary = summarize(rows, run, self.by_tenant)
        if not workload.closed_loop:  # whose callers slow down with the cluster
            cause = overload(rows, run, cluster, self.costs, self.core.lending)
            summary = replace(summary, overload=cause)
        if self.verbose:
            note(f"{label}: {_verdict(summary)}")
        return Trial(rows, prefill, decode, run, summary, workload.agents)

    def _policy_result(self, trial: Trial) -> PolicyResult:
        return PolicyResult(self.core.policy, trial.summary, trial.prefill, trial.decode)


def _rate(workload: Workload) -> float | None:
    return arrival_rate([row.arrival_s for row in workload.trace.rows])


def _verdict(summary: Summary) -> str:
    if summary.overload:
        return "it cannot keep up"
    met = summary.attainment
    return "done" if met is None else f"{percent(met)} of the worst class met"
