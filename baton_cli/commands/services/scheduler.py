from typing import Annotated

from baton.cli.flags import Origin, Without
from baton.cli.service import ProcessSettings, run_service
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server import LeaseSettings, serve
from scheduler_svc.server.settings import ServerSettings, Source


def run(
    server: Annotated[ServerSettings, Without("tls_server_name")],
    core: CoreSettings,
    leasing: LeaseSettings,
    process: ProcessSettings,
    origin: Origin,
) -> None:
    def read() -> tuple[ServerSettings, CoreSettings]:
        settings = origin.read_again()
        return settings["server"], settings["core"]

    source = Source(origin.file.path, read) if origin.file else None
    run_service(serve(server, core, source, leasing), process)
