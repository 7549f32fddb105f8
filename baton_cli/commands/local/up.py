import asyncio
import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from rich.console import Console

from baton.cli.flags import Origin, Without
from baton.cli.service import ProcessSettings
from baton.config.settings import SettingError
from baton.gateway import ApiSettings
from baton_cli.local.cluster import LocalCluster
from baton_cli.local.foreground import print_line, run_until_signal, start_with_progress
from baton_cli.local.gateway import LocalGateway, with_usage_key
from baton_cli.local.log import ClusterLog
from baton_cli.local.plan import UpSettings
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import WorkerSettings


def run(
    size: UpSettings,
    worker: Annotated[WorkerSettings, Without("scheduler", "name", "kv_port", "kv_advertise")],
    pair: PairSettings,
    server: Annotated[ServerSettings, Without("expect_workers")],
    core: CoreSettings,
    api: ApiSettings,
    process: Annotated[ProcessSettings, Without("exit_with_stdin")],
    config: Path | None,
    origin: Origin,
) -> None:
    if server.port and server.port == server.http_port:
        raise SettingError(f"--port and --http-port are both {server.port}; they must differ")
    if "one_gpu" in origin.defaulted() and pair != PairSettings():
        size = replace(size, one_gpu="split")  # they say how to split it
    server = with_usage_key(server)
    console = Console(stderr=True)
    log = ClusterLog(console, process)
    cluster = LocalCluster(
        replace(server, http_port=0),  # the one that was asked for is the gateway's
        core,
        worker,
        process,
        prefill=size.prefill,
        decode=size.decode,
        one_gpu=size.one_gpu,
        pair=pair,
        config=config,
        from_file=origin.from_file(),
        log=log.write,
    )
    gateway = LocalGateway(cluster, server, api)
    hint = shlex.join(["baton", "generate", *_how_to_connect(cluster, server), "--chat", "Hello"])
    model = worker.served_model_name or worker.model
    logging.basicConfig(level=process.log_level.upper(), handlers=[log])
    run_until_signal(_serve(cluster, gateway, model, hint, console, log))


def _how_to_connect(cluster: LocalCluster, server: ServerSettings) -> list[str]:
    mutual = server.tls_require_client_cert
    values = {
        "--scheduler": cluster.address,
        "--tls-ca": server.tls_ca,
        "--tls-server-name": server.tls_server_name,
        "--tls-cert": mutual and "CERT",
        "--tls-key": mutual and "KEY",
        "--api-key-file": server.has_keys and "FILE",
    }
    words = [word for flag, value in values.items() if value for word in (flag, str(value))]
    return [*words, "--tls"] if server.tls_cert and not server.tls_ca else words


async def _serve(
    cluster: LocalCluster,
    gateway: LocalGateway,
    model: str,
    hint: str,
    console: Console,
    log: ClusterLog,
) -> None:
    async with cluster, gateway.serving():
        log.info(f"Starting {', '.join(child.name for child in cluster.children)} for {model}")
        await start_with_progress(cluster, console)
        # The one line on standard output, for a script to wait for.
        ready = f"Baton is ready: gRPC on {cluster.address}, HTTP on {gateway.address}"
        print_line(Console(), ready, "bold green")
        log.info(f"The OpenAI API is at {gateway.url}/v1")
        log.info(f"Try: {hint}")
        await asyncio.Event().wait()
