import time
from dataclasses import replace
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from baton.cli.flags import Only
from baton.cli.service import ProcessSettings
from baton.client import Answer, AsyncClient
from baton_cli.connection import client_errors
from baton_cli.demo import screen
from baton_cli.demo.scenario import BACKGROUND, DemoRequest, Scenario
from baton_cli.local.cluster import LocalCluster
from baton_cli.local.foreground import print_line, run_until_signal, start_with_progress
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings
from worker_runtime.settings import WorkerSettings


def run(worker: Annotated[WorkerSettings, Only("model", "device")]) -> None:
    worker = replace(
        worker,
        max_sequences=len(BACKGROUND),
        kv_tokens=4096,
        batch_tokens=256,
        dtype="float32",  # in bfloat16, rounding depends on who else is in the batch
        toy_step_ms=40,
        lending=False,
    )
    if not run_until_signal(_demo(worker, Console())):
        raise typer.Exit(130)


async def _demo(worker: WorkerSettings, console: Console) -> None:
    def log(name: str, line: str) -> None:
        if not console.is_terminal and not playing:
            print_line(console, f"{name:<10}| {line}")

    playing = False
    server, core = ServerSettings(port=0, http_port=0), CoreSettings(lending=False)
    cluster = LocalCluster(server, core, worker, ProcessSettings(), prefill=1, decode=1, log=log)
    slots = worker.max_sequences
    print_line(
        console, f"Starting a scheduler, a prefill worker and a decode worker with {slots} slots."
    )
    async with cluster:
        await start_with_progress(cluster, console)
        playing = True
        print_line(console, f"{worker.model} is ready on {cluster.address}.\n")
        with client_errors():
            async with AsyncClient(cluster.address) as client:
                requests, victims = await _play(client, console)
    print_line(console, "")
    for line in screen.summary(requests, victims):
        print_line(console, line, "bold")
    if not victims:
        raise typer.TyperException("no request was preempted, so the demo showed nothing")
    if not all(screen.is_unchanged(request, alone) for request, alone in victims):
        raise typer.TyperException("a preempted answer differs from the same answer alone")


async def _play(
    client: AsyncClient, console: Console
) -> tuple[list[DemoRequest], list[tuple[DemoRequest, Answer]]]:
    started_s = time.monotonic()
    scenario = Scenario(
        client, lambda line: print_line(console, f"{time.monotonic() - started_s:5.1f} s  {line}")
    )
    if not console.is_terminal:
        return scenario.requests, await scenario.play()
    with Live(
        console=console,
        get_renderable=lambda: screen.table(scenario.requests, console.width),
        refresh_per_second=10,
    ):
        return scenario.requests, await scenario.play()
