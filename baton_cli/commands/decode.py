from dataclasses import dataclass

from baton.channels import check_address
from baton.cli.service import ProcessSettings, run_service
from baton.settings import Settings, option
from decode_worker import serve
from worker_runtime.settings import WorkerSettings


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(Settings):
    """What only a decode worker has."""

    mixed: bool = option(False, "Prefill too, whether or not lending is on.")


def run(worker: WorkerSettings, decode: DecodeSettings, process: ProcessSettings) -> None:
    check_address(worker.scheduler, "--scheduler")
    run_service(serve(worker, mixed=decode.mixed), process)
