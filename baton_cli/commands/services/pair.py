import decode_worker.service
import prefill_worker.service
from baton.cli.service import ProcessSettings, run_service
from baton.net.channels import check_address
from worker_runtime.pair import serve
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import WorkerSettings


def run(worker: WorkerSettings, pair: PairSettings, process: ProcessSettings) -> None:
    check_address(worker.scheduler, "--scheduler")
    decode, prefill = decode_worker.service.service(worker), prefill_worker.service.service(worker)
    run_service(serve(decode, prefill, pair), process)
