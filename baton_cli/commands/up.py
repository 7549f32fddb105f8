import asyncio
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rich.console import Console

from baton.settings import SettingError, Settings, option
from baton_cli.flags import Only, Without
from baton_cli.local.cluster import LocalCluster
from baton_cli.local.foreground import run_until_signal, say, start_with_progress
from baton_cli.service import ProcessSettings
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings
from worker_runtime.settings import WorkerSettings


@dataclass(frozen=True, kw_only=True)
class UpSettings(Settings):
    """The size of a cluster on one machine."""

    prefill: int = option(
        1, "Prefill workers. With 0, the decode workers do both.", minimum=0, maximum=64
    )
    decode: int = option(1, "Decode workers.", minimum=1, maximum=64)


def run(
    size: UpSettings,
    worker: Annotated[WorkerSettings, Without("scheduler", "name", "kv_port", "kv_advertise")],
    server: Annotated[ServerSettings, Without("expect_workers")],
    core: CoreSettings,
    process: Annotated[ProcessSettings, Only("log_level")],
    config: Path | None,
) -> None:
    if server.port and server.port == server.http_port:
        raise SettingError(f"--port and --http-port are both {server.port}; they must differ")
    console = Console(stderr=True)
    cluster = LocalCluster(
        server,
        core,
        worker,
        process,
        prefill=size.prefill,
        decode=size.decode,
        config=config,
        log=lambda name, line: say(console, f"{name:<10}| {line}"),
    )
    run_until_signal(_serve(cluster, worker.served_model_name or worker.model, console))


async def _serve(cluster: LocalCluster, model: str, console: Console) -> None:
    async with cluster:
        say(console, f"Starting {', '.join(part.name for part in cluster.parts)} for {model}")
        await start_with_progress(cluster, console)
        # The one line on standard output, for a script to wait for.
        ready = f"Baton is ready: gRPC on {cluster.address}, HTTP on {cluster.http_address}"
        say(Console(), ready, "bold green")
        say(console, f"Try: baton generate --scheduler {shlex.quote(cluster.address)} --chat Hello")
        await asyncio.Event().wait()
