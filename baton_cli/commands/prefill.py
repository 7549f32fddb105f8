from baton_cli.service import ProcessSettings, run_service
from prefill_worker import serve
from worker_runtime.settings import WorkerSettings


def run(worker: WorkerSettings, process: ProcessSettings) -> None:
    run_service(serve(worker), process)
