import asyncio
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from grpc import StatusCode

from baton.cli.flags import Only
from baton.client import AsyncClient, BatonError
from baton.client.request import MAX_TIMEOUT_S
from baton.config.settings import Settings, option
from baton.v1.scheduler_pb2 import ModelState
from baton.workload.live.client import CountingClient
from baton.workload.live.load_generator import LoadGenerator, pick_model
from baton.workload.live.sampling import sample_cluster
from baton.workload.reading import ReadingSettings, Trace
from baton.workload.results import Result
from baton.workload.rows import TraceRow
from baton.workload.shaping import ShapingSettings
from baton.workload.summary import summarize
from baton.workload.synthetic import poisson_arrivals, uniform_workload
from baton.workload.tables import count, figure
from baton_cli.connection import ConnectionSettings
from baton_cli.runs.inputs import WorkloadSettings, describe, generated, read, renumber, shaped
from baton_cli.runs.live import with_client
from baton_cli.runs.outputs import OutputSettings, check_paths, publish
from baton_cli.runs.progress import progress
from scheduler_svc.core.settings import CoreSettings

_GENERATED_REQUESTS = 64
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
    workload: WorkloadSettings,
    bench: BenchSettings,
    shaping: ShapingSettings,
    output: OutputSettings,
    reading: ReadingSettings,
    core: Annotated[CoreSettings, Only("priorities")],
    config: Path | None,
) -> None:
    check_paths(output.paths, {"--trace": workload.trace, "--config": config})
    source, trace = _workload(workload, bench, shaping, reading)
    rows = shaped(trace.rows, shaping, core)
    seed = secrets.randbits(64) if workload.seed is None else workload.seed
    model, generator = with_client(
        connection, lambda client: _send(client, rows, seed, bench, bool(output.report))
    )
    renumber(generator.run, trace.indexes)
    limit = f", {bench.concurrency:,} at a time" if bench.concurrency else ""
    result = Result(
        simulated=False,
        setup={"Workload": describe(source, rows) + limit, **_setup(connection, model)},
        rows=rows,
        run=generator.run,
        summary=summarize(rows, generator.run, output.by_tenant),
        by_tenant=output.by_tenant,
        warnings=[*trace.warnings, *_warnings(generator)],
        skipped_rows=trace.skipped_rows,
    )
    publish(result, output)
    if failed := result.summary.requests - result.summary.finished:
        raise typer.TyperException(f"{failed:,} of {count(len(rows), 'request')} did not finish")


def _workload(
    settings: WorkloadSettings,
    bench: BenchSettings,
    shaping: ShapingSettings,
    reading: ReadingSettings,
) -> tuple[str, Trace]:
    if settings.trace:
        return settings.trace.name, read(settings.trace, settings.requests, reading)
    requests = reading.limit or settings.requests or _GENERATED_REQUESTS
    rows = uniform_workload(requests, bench.input_tokens, bench.output_tokens)
    source = f"{bench.input_tokens:,} tokens in and {bench.output_tokens:,} out"
    return source, generated(poisson_arrivals(rows, settings.seed or 0) if shaping.rate else rows)


async def _send(
    client: CountingClient, rows: list[TraceRow], seed: int, bench: BenchSettings, timelines: bool
) -> tuple[ModelState, LoadGenerator]:
    model = await _find_model(client, bench.model)
    generator = LoadGenerator(
        client, model, rows, seed=seed, concurrency=bench.concurrency, timeout_s=bench.timeout_s
    )
    sampler = None
    if timelines and model.workers:
        sampler = asyncio.create_task(
            sample_cluster(client, model.name, generator.run, generator.now_s)
        )
    try:
        with progress("Requests", len(rows)) as advance:
            await generator.send_all(advance)
    except asyncio.CancelledError:
        pass  # Ctrl-C: what was measured until now is still shown
    finally:
        if sampler:
            sampler.cancel()
    return model, generator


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


def _warnings(generator: LoadGenerator) -> list[str]:
    if generator.worst_lag_s < _NOTABLE_LAG_S:
        return []
    lag = figure(generator.worst_lag_s * 1000)
    return [f"This process sent requests up to {lag} ms late, which counts in their TTFT."]
