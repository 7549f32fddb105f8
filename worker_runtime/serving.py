"""Runs one of Baton's own workers, in any role."""

import logging
from collections.abc import Callable
from dataclasses import replace

from baton import worker
from baton.channels import MAX_MESSAGE_BYTES
from baton.settings import SettingError
from baton.tls import Certificates
from baton.v1 import common_pb2
from worker_runtime.backend import LoadError
from worker_runtime.engine import PagedEngine
from worker_runtime.loading import load_backend
from worker_runtime.settings import WorkerSettings
from worker_runtime.toy.paced import PacedEngine
from worker_runtime.transfer.server import KvServer

log = logging.getLogger(__name__)


async def serve(settings: WorkerSettings, role: "common_pb2.Role.ValueType") -> None:
    settings.check_exposure(settings.kv_host, "--kv-host")
    key, tls, among_workers = _key_reader(settings), settings.tls_files(), None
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
        await worker.serve(
            lambda: _load(settings, server),
            settings.scheduler,
            role=role,
            name=settings.name,
            drain_timeout_s=settings.drain_timeout_s,
            tls=tls,
            key=key,
        )
    finally:
        await server.stop()


def _key_reader(settings: WorkerSettings) -> Callable[[], str | None]:
    """Reads the key now, to fail early. Later, a file that cannot be read leaves the last one."""
    key = settings.read_worker_key()

    def read() -> str | None:
        nonlocal key
        try:
            key = settings.read_worker_key()
        except SettingError as error:
            log.error("keeping the old key: %s", error)
        return key

    return read


def _load(settings: WorkerSettings, server: KvServer) -> PagedEngine:
    backend, costs = load_backend(settings)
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
