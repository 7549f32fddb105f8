import time
from dataclasses import replace
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from baton.cli.flags import Only
from baton.cli.service import ProcessSettings
from baton.client import Answer, AsyncClient, BatonError
from baton_cli.demo import screen
from baton_cli.demo.story import BACKGROUND, Job, Story
from baton_cli.local.cluster import LocalCluster
from baton_cli.local.foreground import run_until_signal, say, start_with_progress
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
            say(console, f"{name:<10}| {line}")

    playing = False
    server, core = ServerSettings(port=0, http_port=0), CoreSettings(lending=False)
    cluster = LocalCluster(server, core, worker, ProcessSettings(), prefill=1, decode=1, log=log)
    slots = worker.max_sequences
    say(console, f"Starting a scheduler, a prefill worker and a decode worker with {slots} slots.")
    async with cluster:
        await start_with_progress(cluster, console)
        playing = True
        say(console, f"{worker.model} is ready on {cluster.address}.\n")
        try:
            async with AsyncClient(cluster.address) as client:
                jobs, victims = await _play(client, console)
        except BatonError as error:
            raise typer.TyperException(str(error)) from None
    say(console, "")
    for line in screen.summary(jobs, victims):
        say(console, line, "bold")
    if not victims:
        raise typer.TyperException("no request was preempted, so the demo showed nothing")
    if not all(screen.unharmed(job, alone) for job, alone in victims):
        raise typer.TyperException("a preempted answer differs from the same answer alone")


async def _play(
    client: AsyncClient, console: Console
) -> tuple[list[Job], list[tuple[Job, Answer]]]:
    started_s = time.monotonic()
    story = Story(
        client, lambda line: say(console, f"{time.monotonic() - started_s:5.1f} s  {line}")
    )
    if not console.is_terminal:
        return story.jobs, await story.play()
    with Live(
        console=console,
        get_renderable=lambda: screen.table(story.jobs, console.width),
        refresh_per_second=10,
    ):
        return story.jobs, await story.play()
