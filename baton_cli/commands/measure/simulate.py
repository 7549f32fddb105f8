import math
from dataclasses import dataclass, replace
from pathlib import Path

import typer

from baton.config.settings import SettingError, Settings, option
from baton.profile import BUILT_IN as BUILT_IN_PROFILES
from baton.profile import Profile
from baton.workload.agents import AgentSettings
from baton.workload.reading import ReadingSettings
from baton.workload.results import Result
from baton.workload.script import Played
from baton.workload.shaping import ShapingSettings
from baton.workload.summary import has_targets
from baton.workload.synthetic import mixed_workload
from baton_cli.runs.experiment import Conclusion, Experiment
from baton_cli.runs.inputs import Inputs, WorkloadSettings
from baton_cli.runs.outputs import OutputSettings, check_paths, publish
from baton_cli.runs.workload import Workload
from scheduler_svc.core.policies import BUILT_IN, load_policy
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.search import Trial
from scheduler_svc.sim.settings import ClusterSettings
from scheduler_svc.sim.violation import Violation

_GENERATED_REQUESTS = 1000
_AGENTS_DURATION_S = 1200.0
_USUAL_CONTEXT_SHARE = 0.6  # that an agent holds, on average


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """Questions that take several simulated runs."""

    goodput: bool = option(False, "Find the highest rate at which the targets are met.")
    fewest_gpus: bool = option(False, "Find the fewest workers, and a split, that meet them.")
    most_agents: bool = option(False, "Find the most generated agents that meet them.")
    compare: tuple[str, ...] = option(
        (), "Policies to run beside --policy, with commas between them, or 'all'."
    )
    attainment: float = option(
        0.9, "The share of every class that must meet its targets.", minimum=0.01, maximum=1
    )
    max_gpus: int = option(64, "Where --fewest-gpus gives up.", minimum=2, maximum=4096)
    curve_runs: int = option(
        5, "Extra runs at other loads, for the curve in --report.", minimum=0, maximum=50
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.goodput + self.fewest_gpus + self.most_agents > 1:
            raise SettingError("give only one of --goodput, --fewest-gpus and --most-agents")


def run(
    settings: WorkloadSettings,
    agents: AgentSettings,
    shaping: ShapingSettings,
    cluster: ClusterSettings,
    search: SearchSettings,
    output: OutputSettings,
    reading: ReadingSettings,
    core: CoreSettings,
    config: Path | None,
) -> None:
    file = None if cluster.profile in BUILT_IN_PROFILES else Path(cluster.profile)
    check_paths(output.paths, {"--trace": settings.trace, "--profile": file, "--config": config})
    cores, warnings = _policies(core, search)
    profile = cluster.load_profile()
    workload = _workload(Inputs(settings, agents, shaping, reading, core), search, cluster, profile)
    searching = search.goodput or search.fewest_gpus or search.most_agents
    if searching and not has_targets(workload.trace.rows):
        raise SettingError(
            "a search needs targets, and the requests have none; "
            "give --ttft-slo-ms or --tpot-slo-ms, or `priorities` in --config"
        )
    verbose = bool(searching or output.report or search.compare)
    experiment = Experiment(
        workload, cluster, core, profile.costs, search.attainment, output.by_tenant, verbose
    )
    curve_runs = search.curve_runs if output.report else 0
    trial, first = _conclude(experiment, search, curve_runs)
    others = [
        _conclude(replace(experiment, core=other), search, curve_runs)[1] for other in cores[1:]
    ]
    result = Result(
        simulated=True,
        setup=_setup(replace(workload, agents=trial.agents), trial, cluster, profile, core),
        rows=trial.rows,
        run=trial.run,
        summary=trial.summary,
        by_tenant=output.by_tenant,
        required_attainment=search.attainment,
        policies=[first, *others],
        warnings=[*workload.warnings(Played(trial.rows, trial.run)), *warnings],
        skipped_rows=workload.trace.skipped_rows,
        closed_loop=workload.closed_loop,
        agents=trial.agents,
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
    inputs: Inputs, search: SearchSettings, cluster: ClusterSettings, profile: Profile
) -> Workload:
    settings, agents = inputs.settings, inputs.agents.agents
    if search.goodput and (agents or settings.closed_loop):
        raise SettingError(
            "--goodput varies a rate, which --agents and --closed-loop do not have; "
            "give --most-agents"
        )
    if agents or search.most_agents:
        kv_tokens = cluster.kv_tokens - cluster.kv_tokens % cluster.block_tokens
        most_tokens = min(profile.context_tokens, kv_tokens)
        workload = inputs.generated_agents(agents or 1, most_tokens, _AGENTS_DURATION_S)
        return workload if agents else workload.of(_agents_that_fit(workload, cluster, profile))
    if settings.trace:
        return inputs.read(settings.trace)
    requests, seed = inputs.requests or _GENERATED_REQUESTS, settings.seed or 0
    rows = mixed_workload(requests, seed, inputs.core.higher_priority_first)
    return inputs.generated(f"generated chat, agents and a batch job (seed {seed})", rows)


def _agents_that_fit(workload: Workload, cluster: ClusterSettings, profile: Profile) -> int:
    """Where a search begins."""
    generator = workload.generator
    assert generator
    tokens = cluster.kv_tokens + profile.host_gib * 2**30 / profile.kv_bytes_per_token
    each = _USUAL_CONTEXT_SHARE * generator.context_tokens
    agents = math.ceil(max(1, cluster.prefill + cluster.decode) * tokens / each)
    return min(agents, generator.settings.most_agents(workload.duration_s))


def _conclude(experiment: Experiment, search: SearchSettings, curve_runs: int) -> Conclusion:
    try:
        if search.goodput:
            return experiment.goodput()
        if search.most_agents:
            return experiment.most_agents()
        trial, policy = (
            experiment.fewest_gpus(search.max_gpus) if search.fewest_gpus else experiment.once()
        )
        return trial, replace(policy, curve=experiment.curve(trial, curve_runs))
    except Violation as error:
        raise typer.TyperException(f"the scheduler broke an invariant: {error}") from None


def _setup(
    workload: Workload, trial: Trial, cluster: ClusterSettings, profile: Profile, core: CoreSettings
) -> dict[str, str]:
    changed = [
        _as_flag(field.name, value)
        for field, _ in core.options()
        if field.name != "policy" and (value := getattr(core, field.name)) != field.default
    ]
    return {
        "Workload": workload.describe(trial.rows),
        "Cluster": f"{trial.prefill} prefill + {trial.decode} decode of {cluster.profile}",
        "Each worker": f"{cluster.kv_tokens:,} KV tokens, {cluster.max_sequences:,} sequences, "
        f"{profile.host_gib:,.10g} GiB of host memory, links of {profile.link_gb_s:,.10g} GB/s",
        "Policy": " ".join([core.policy, *changed]),
    }


def _as_flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {value}"
