"""Runs one of Baton's own workers, in any role."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from baton.net.channels import MAX_MESSAGE_BYTES
from baton.net.keys import rotating_key
from baton.net.tls import Certificates
from baton.text.overrides import overridden, read_overrides
from baton.v1 import common_pb2
from baton.worker.connection import SchedulerEndpoint
from baton.worker.serving import run_worker
from baton.worker.shutdown import Shutdown
from worker_runtime.backend import KvPool, LoadError
from worker_runtime.engine import PagedEngine
from worker_runtime.host.claims import Claim
from worker_runtime.host.sizing import check_host_cache_fits, claim_host_memory
from worker_runtime.loading import Load, load_backend
from worker_runtime.settings import WorkerSettings
from worker_runtime.toy.paced import PacedEngine
from worker_runtime.transfer.server import KvServer

log = logging.getLogger(__name__)


class Service(NamedTuple):
    """What `prefill_worker` or `decode_worker` makes of a worker's settings."""

    settings: WorkerSettings  # the role's own, whose `phases` say what the model prepares for
    role: "common_pb2.Role.ValueType"
    warm_up: Callable[[KvPool], None]  # makes once the copies of KV that the role lives on
    workers: int = 1  # in its process, which divide its share of host memory


async def serve(service: Service) -> None:
    shutdown = Shutdown(service.settings.drain_timeout_s)
    with shutdown.handling_signals():
        await run(service, partial(load_backend, service.settings), shutdown)


async def run(service: Service, load: Load, shutdown: Shutdown) -> None:
    """One worker's life. It calls `load` on the thread that will run its steps."""
    settings = service.settings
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
    claim = Claim()
    try:
        target = SchedulerEndpoint.of(settings.scheduler, tls, key)
        await run_worker(
            partial(_engine, service, load, server, claim),
            target,
            settings.name,
            service.role,
            shutdown,
            settings.report_interval_ms,
        )
    finally:
        claim.close()
        await server.stop()


def _engine(service: Service, load: Load, server: KvServer, claim: Claim) -> PagedEngine:
    overrides = read_overrides(service.settings)  # before the slow part
    check_host_cache_fits(service.settings)
    backend, costs = load()
    settings, pool = service.settings, backend.kv
    if pool.block_bytes >= MAX_MESSAGE_BYTES and settings.kv_transport != "local":
        raise LoadError(
            f"a KV block takes {pool.block_bytes >> 20} MiB, and must be under "
            f"{MAX_MESSAGE_BYTES >> 20} to be sent; lower --block-tokens"
        )
    service.warm_up(pool)
    log.info(
        "loaded %s, with KV for %d tokens", settings.model, pool.blocks * settings.block_tokens
    )
    kind = PacedEngine if settings.model == "toy" else PagedEngine
    host = claim_host_memory(settings, pool, claim, service.workers)
    engine = kind(backend, costs, settings, server, host)
    if engine.tokenizer is not None:
        engine.tokenizer = overridden(engine.tokenizer, overrides)
    return engine
