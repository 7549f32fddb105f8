from baton.channels import check_address
from baton.cli.service import ProcessSettings, run_service
from worker_runtime.pair import serve
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import WorkerSettings


def run(worker: WorkerSettings, pair: PairSettings, process: ProcessSettings) -> None:
    check_address(worker.scheduler, "--scheduler")
    run_service(serve(worker, pair), process)
