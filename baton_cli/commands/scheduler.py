from baton_cli.service import ProcessSettings, run_service
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server import serve
from scheduler_svc.server.settings import ServerSettings


def run(server: ServerSettings, core: CoreSettings, process: ProcessSettings) -> None:
    run_service(serve(server, core), process)
