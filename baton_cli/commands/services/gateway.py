from baton.cli.service import ProcessSettings, run_service
from baton.gateway import ApiSettings, GatewaySettings, serve


def run(gateway: GatewaySettings, api: ApiSettings, process: ProcessSettings) -> None:
    run_service(serve(gateway, api), process)
