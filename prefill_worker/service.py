"""A prefill worker's start: what it warms up, and how it joins."""

from baton.cli.service import ProcessSettings, run_service
from baton.net.channels import check_address
from baton.v1 import common_pb2
from prefill_worker.settings import PrefillSettings
from worker_runtime import serving
from worker_runtime.backend import KvPool
from worker_runtime.settings import WorkerSettings


def run(worker: PrefillSettings, process: ProcessSettings) -> None:
    """Run a prefill worker."""
    check_address(worker.scheduler, "--scheduler")
    run_service(serve(worker), process)


async def serve(settings: WorkerSettings) -> None:
    """Serves until drained or signalled. With `lending`, the scheduler may have it decode too."""
    await serving.serve(service(settings))


def service(settings: WorkerSettings) -> serving.Service:
    return serving.Service(PrefillSettings.of(settings), common_pb2.ROLE_PREFILL, _warm_up_copies)


def _warm_up_copies(pool: KvPool) -> None:
    """Or the first hand-off and the first load would wait for CUDA to load kernels."""
    pool.scatter(pool.to_host(pool.gather([0])), [0])
