"""Runs one of Baton's own workers, in any role."""

import logging
from dataclasses import replace
from functools import partial

from baton.channels import MAX_MESSAGE_BYTES
from baton.keys import rotating_key
from baton.tls import Certificates
from baton.v1 import common_pb2
from baton.worker.link import Target
from baton.worker.serving import run_worker
from baton.worker.stopping import Stopper
from worker_runtime.backend import LoadError
from worker_runtime.engine import PagedEngine
from worker_runtime.loading import Load, load_backend
from worker_runtime.settings import WorkerSettings
from worker_runtime.toy.paced import PacedEngine
from worker_runtime.transfer.server import KvServer

log = logging.getLogger(__name__)


async def serve(settings: WorkerSettings, role: "common_pb2.Role.ValueType") -> None:
    stopper = Stopper(settings.drain_timeout_s)
    with stopper.handling_signals():
        await run(settings, role, partial(load_backend, settings), stopper)


async def run(
    settings: WorkerSettings, role: "common_pb2.Role.ValueType", load: Load, stopper: Stopper
) -> None:
    """One worker's life. It calls `load` on the thread that will run its steps."""
    settings.check_exposure(settings.kv_host, "--kv-host")
    key = rotating_key(settings.worker_key, settings.worker_key_file, "--worker-key")
    tls, among_workers = settings.tls_files(), None
    if tls:
        name = settings.kv_server_name or tls.server_name
        among_workers = Certificates(replace(tls, server_name=name))
    server = KvServer(
        settings.kv_host,
        settings.kv_port,
        settings.kv_advertise,
        among_workers,
        settings.tls_require_client_cert,
    )
    try:
        target = Target.of(settings.scheduler, tls, key)
        await run_worker(
            lambda: _engine(settings, load, server), target, settings.name, role, stopper
        )
    finally:
        await server.stop()


def _engine(settings: WorkerSettings, load: Load, server: KvServer) -> PagedEngine:
    backend, costs = load()
    pool = backend.kv
    if pool.block_bytes >= MAX_MESSAGE_BYTES and settings.kv_transport != "local":
        raise LoadError(
            f"a KV block takes {pool.block_bytes >> 20} MiB, and must be under "
            f"{MAX_MESSAGE_BYTES >> 20} to be sent; lower --block-tokens"
        )
    log.info(
        "loaded %s, with KV for %d tokens", settings.model, pool.blocks * settings.block_tokens
    )
    engine = PacedEngine if settings.model == "toy" else PagedEngine
    return engine(backend, costs, settings, server)
