import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer
from grpc import StatusCode

from baton.cli.flags import Only
from baton.client import AsyncClient, BatonError
from baton.client.request import MAX_TIMEOUT_S
from baton.config.settings import SettingError, Settings, option
from baton.v1.scheduler_pb2 import ModelState
from baton.workload.agents import AgentSettings
from baton.workload.live.cache_meter import CacheMeter
from baton.workload.live.client import CountingClient
from baton.workload.live.load_generator import LoadGenerator, pick_model
from baton.workload.live.sampling import sample_cluster
from baton.workload.reading import ReadingSettings
from baton.workload.results import Result
from baton.workload.script import Played
from baton.workload.shaping import ShapingSettings
from baton.workload.summary import FINISHED, summarize
from baton.workload.synthetic import poisson_arrivals, uniform_workload
from baton.workload.tables import count, figure
from baton_cli.connection import ConnectionSettings
from baton_cli.runs.inputs import Inputs, WorkloadSettings
from baton_cli.runs.live import with_client
from baton_cli.runs.outputs import OutputSettings, check_paths, publish
from baton_cli.runs.workload import Workload
from scheduler_svc.core.settings import CoreSettings

_GENERATED_REQUESTS = 64
_AGENTS_DURATION_S = 120.0
_NOTABLE_LAG_S = 0.1


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    """What `bench` sends."""

    model: str | None = option(None, "The model's name. Not needed when there is only one.")
    concurrency: int | None = option(
        None, "Most requests in flight. By default, each is sent when it is due.", minimum=1
    )
    input_tokens: int = option(256, "Length of a prompt, if there is no trace.", minimum=1)
    output_tokens: int = option(64, "Length of an answer, if there is no trace.", minimum=1)
    timeout_s: float = option(
        600.0, "A request fails after this long.", minimum=1e-3, maximum=MAX_TIMEOUT_S
    )


def run(
    connection: ConnectionSettings,
    settings: WorkloadSettings,
    agents: AgentSettings,
    bench: BenchSettings,
    shaping: ShapingSettings,
    output: OutputSettings,
    reading: ReadingSettings,
    core: Annotated[CoreSettings, Only("priorities")],
    config: Path | None,
) -> None:
    check_paths(output.paths, {"--trace": settings.trace, "--config": config})
    seed = secrets.randbits(64) if settings.seed is None else settings.seed
    workload_for = _workload(Inputs(settings, agents, shaping, reading, core), bench, seed)

    async def measure(client: CountingClient) -> Result:
        model = await _find_model(client, bench.model)
        workload = workload_for(model)
        played, lag_s = await _send(client, model, workload, seed, bench, bool(output.report))
        limit = f", {bench.concurrency:,} at a time" if bench.concurrency else ""
        return Result(
            simulated=False,
            setup={"Workload": workload.describe(played.rows) + limit, **_setup(connection, model)},
            rows=played.rows,
            run=played.run,
            summary=summarize(*played, output.by_tenant),
            by_tenant=output.by_tenant,
            warnings=[*workload.warnings(played), *_warnings(lag_s)],
            skipped_rows=workload.trace.skipped_rows,
            closed_loop=workload.closed_loop,
            agents=workload.agents,
        )

    result = with_client(connection, measure)
    publish(result, output)
    records = result.run.records
    if failed := sum(record.outcome != FINISHED for record in records):
        raise typer.TyperException(f"{failed:,} of {count(len(records), 'request')} did not finish")


def _workload(inputs: Inputs, bench: BenchSettings, seed: int) -> Callable[[ModelState], Workload]:
    """Agents are sized to the model. Whatever can fail without it does so now."""
    if agents := inputs.agents.agents:
        inputs.check_agents(agents, _AGENTS_DURATION_S)
        name = f"bench-{seed % 2**32:08x}"  # or a run would go on with the last one's sessions
        return lambda model: inputs.generated_agents(
            agents, _most_tokens(model, inputs.agents), _AGENTS_DURATION_S, name
        )
    if inputs.settings.trace:
        workload = inputs.read(inputs.settings.trace)
    else:
        requests = inputs.requests or _GENERATED_REQUESTS
        rows = uniform_workload(requests, bench.input_tokens, bench.output_tokens)
        if inputs.shaping.rate:
            rows = poisson_arrivals(rows, inputs.settings.seed or 0)
        source = f"{bench.input_tokens:,} tokens in and {bench.output_tokens:,} out"
        workload = inputs.generated(source, rows)
    return lambda _: workload


def _most_tokens(model: ModelState, agents: AgentSettings) -> int:
    """A request that fits the smallest worker can run in any role."""
    if model.workers:
        return min(model.context_tokens, *(w.kv_blocks * w.block_tokens for w in model.workers))
    if not agents.agent_context_tokens:
        raise SettingError("this API key may not describe the cluster; give --agent-context-tokens")
    return agents.agent_context_tokens


async def _send(
    client: CountingClient,
    model: ModelState,
    workload: Workload,
    seed: int,
    bench: BenchSettings,
    timelines: bool,
) -> tuple[Played, float]:
    """Also gives the longest time by which a request was sent late."""
    script = workload.script()
    generator = LoadGenerator(
        client, model, script, seed=seed, concurrency=bench.concurrency, timeout_s=bench.timeout_s
    )
    meter, samplers = CacheMeter(client, model.name), []
    await meter.sample()
    if model.workers:
        samplers.append(asyncio.create_task(meter.watch(workload.warm_up_s)))
    if timelines and model.workers:
        sampling = sample_cluster(client, model.name, generator.run, generator.now_s)
        samplers.append(asyncio.create_task(sampling))
    try:
        with workload.progress("Sending") as advance:
            await generator.send_all(advance)
            await meter.sample()
    except asyncio.CancelledError:
        pass  # Ctrl-C: what was measured until now is still shown
    finally:
        for sampler in samplers:
            sampler.cancel()
    return script.played(replace(generator.run, cache=meter.use)), generator.worst_lag_s


async def _find_model(client: AsyncClient, name: str | None) -> ModelState:
    try:
        return pick_model(await client.cluster(), name)
    except BatonError as error:
        if error.code is not StatusCode.PERMISSION_DENIED:
            raise
        return ModelState(name=name or "")


def _setup(connection: ConnectionSettings, model: ModelState) -> dict[str, str]:
    if not model.workers:
        return {"Cluster": f"{connection.scheduler}, which this API key may not describe"}
    workers = count(len(model.workers), "worker")
    return {
        "Cluster": f"{workers} of {model.name} at {connection.scheduler}",
        "Policy": model.policy,
    }


def _warnings(worst_lag_s: float) -> list[str]:
    if worst_lag_s < _NOTABLE_LAG_S:
        return []
    lag = figure(worst_lag_s * 1000)
    return [f"This process sent requests up to {lag} ms late, which counts in their TTFT."]
