from dataclasses import dataclass, replace
from pathlib import Path

import typer

from baton.config.settings import SettingError, Settings, option
from baton.profile import BUILT_IN as BUILT_IN_PROFILES
from baton.profile import load_profile
from baton.workload.reading import ReadingSettings, Trace
from baton.workload.results import Result
from baton.workload.shaping import ShapingSettings
from baton.workload.summary import has_targets
from baton.workload.synthetic import mixed_workload
from baton_cli.runs.experiment import Conclusion, Experiment
from baton_cli.runs.inputs import WorkloadSettings, describe, generated, read, shaped
from baton_cli.runs.outputs import OutputSettings, check_paths, publish
from scheduler_svc.core.policies import BUILT_IN, load_policy
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.search import Trial
from scheduler_svc.sim.settings import ClusterSettings
from scheduler_svc.sim.violation import Violation

_GENERATED_REQUESTS = 1000


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """Questions that take several simulated runs."""

    goodput: bool = option(False, "Find the highest rate at which the targets are met.")
    fewest_gpus: bool = option(False, "Find the fewest workers, and a split, that meet them.")
    compare: tuple[str, ...] = option(
        (), "Policies to run beside --policy, with commas between them, or 'all'."
    )
    attainment: float = option(
        0.9, "The share of every class that must meet its targets.", minimum=0.01, maximum=1
    )
    max_gpus: int = option(64, "Where --fewest-gpus gives up.", minimum=2, maximum=4096)
    curve_runs: int = option(
        5, "Extra runs at other rates, for the curve in --report.", minimum=0, maximum=50
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.goodput and self.fewest_gpus:
            raise SettingError("give --goodput or --fewest-gpus, not both")


def run(
    workload: WorkloadSettings,
    shaping: ShapingSettings,
    cluster: ClusterSettings,
    search: SearchSettings,
    output: OutputSettings,
    reading: ReadingSettings,
    core: CoreSettings,
    config: Path | None,
) -> None:
    profile = None if cluster.profile in BUILT_IN_PROFILES else Path(cluster.profile)
    check_paths(output.paths, {"--trace": workload.trace, "--profile": profile, "--config": config})
    cores, warnings = _policies(core, search)
    costs = load_profile(cluster.profile).costs
    source, trace = _workload(workload, reading, core)
    rows = shaped(trace.rows, shaping, core)
    searching = search.goodput or search.fewest_gpus
    if searching and not has_targets(rows):
        raise SettingError(
            "a search needs targets, and the requests have none; "
            "give --ttft-slo-ms or --tpot-slo-ms, or `priorities` in --config"
        )
    verbose = bool(searching or output.report or search.compare)
    experiment = Experiment(
        rows, cluster, core, costs, search.attainment, output.by_tenant, trace.indexes, verbose
    )
    curve_runs = search.curve_runs if output.report else 0
    trial, first = _conclude(experiment, search, curve_runs)
    others = [
        _conclude(replace(experiment, core=other), search, curve_runs)[1] for other in cores[1:]
    ]
    result = Result(
        simulated=True,
        setup=_setup(source, trial, cluster, core),
        rows=trial.rows,
        run=trial.run,
        summary=trial.summary,
        by_tenant=output.by_tenant,
        required_attainment=search.attainment,
        policies=[first, *others],
        warnings=[*trace.warnings, *warnings],
        skipped_rows=trace.skipped_rows,
    )
    publish(result, output)


def _policies(core: CoreSettings, search: SearchSettings) -> tuple[list[CoreSettings], list[str]]:
    """Loads each one now, so that a wrong name costs no runs."""
    listed = ",".join(search.compare).replace(",", " ").split()
    names = [core.policy, *(n for name in listed for n in (BUILT_IN if name == "all" else [name]))]
    cores = [replace(core, policy=name) for name in dict.fromkeys(names)]
    warnings = []
    for each in cores:
        try:
            used = load_policy(each).name
        except SettingError as error:
            flag = "--policy" if each.policy == core.policy else "--compare"
            raise SettingError(str(error).replace("--policy", flag, 1)) from None
        if used != each.policy:
            warnings.append(f"{each.policy} needs the prefix cache, so it ran as {used}.")
    return cores, warnings


def _workload(
    settings: WorkloadSettings, reading: ReadingSettings, core: CoreSettings
) -> tuple[str, Trace]:
    if settings.trace:
        return settings.trace.name, read(settings.trace, settings.requests, reading)
    requests, seed = reading.limit or settings.requests or _GENERATED_REQUESTS, settings.seed or 0
    source = f"generated chat, agents and a batch job (seed {seed})"
    return source, generated(mixed_workload(requests, seed, core.higher_priority_first))


def _conclude(experiment: Experiment, search: SearchSettings, curve_runs: int) -> Conclusion:
    try:
        if search.goodput:
            return experiment.goodput()
        trial, policy = (
            experiment.fewest_gpus(search.max_gpus) if search.fewest_gpus else experiment.once()
        )
        return trial, replace(policy, curve=experiment.curve(trial, curve_runs))
    except Violation as error:
        raise typer.TyperException(f"the scheduler broke an invariant: {error}") from None


def _setup(
    source: str, trial: Trial, cluster: ClusterSettings, core: CoreSettings
) -> dict[str, str]:
    changed = [
        _as_flag(field.name, value)
        for field, _ in core.options()
        if field.name != "policy" and (value := getattr(core, field.name)) != field.default
    ]
    return {
        "Workload": describe(source, trial.rows),
        "Cluster": f"{trial.prefill} prefill + {trial.decode} decode of {cluster.profile}",
        "Each worker": f"{cluster.kv_tokens:,} KV tokens, {cluster.max_sequences:,} sequences",
        "Policy": " ".join([core.policy, *changed]),
    }


def _as_flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {value}"
