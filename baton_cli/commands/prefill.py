from baton.channels import check_address
from baton.cli.service import ProcessSettings, run_service
from prefill_worker import serve
from worker_runtime.settings import WorkerSettings


def run(worker: WorkerSettings, process: ProcessSettings) -> None:
    check_address(worker.scheduler, "--scheduler")
    run_service(serve(worker), process)
