"""A decode worker's start: what it warms up, and how it joins."""

from dataclasses import replace

from baton.cli.service import ProcessSettings, run_service
from baton.net.channels import check_address
from baton.v1 import common_pb2
from decode_worker.settings import DecodeSettings
from worker_runtime import serving
from worker_runtime.backend import KvPool
from worker_runtime.settings import WorkerSettings


def run(worker: DecodeSettings, process: ProcessSettings) -> None:
    """Run a decode worker."""
    check_address(worker.scheduler, "--scheduler")
    run_service(serve(worker), process)


async def serve(settings: WorkerSettings, mixed: bool = False) -> None:
    """Serves until drained or signalled. A `mixed` worker prefills too, even with lending off."""
    own = DecodeSettings.of(settings)
    await serving.serve(service(replace(own, mixed=mixed or own.mixed)))


def service(settings: WorkerSettings) -> serving.Service:
    own = DecodeSettings.of(settings)
    role = common_pb2.ROLE_MIXED if own.mixed else common_pb2.ROLE_DECODE
    return serving.Service(own, role, _warm_up_swapping)


def _warm_up_swapping(pool: KvPool) -> None:
    """Takes a block to the host and back, which is also how pulled KV arrives.

    Otherwise the first urgent request would wait while CUDA loads kernels for its victim's swap.
    """
    pool.scatter(pool.to_device(pool.to_host(pool.gather([0]))), [0])
