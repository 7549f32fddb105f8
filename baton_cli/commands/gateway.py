from baton.gateway import ApiSettings, GatewaySettings, serve
from baton_cli.service import ProcessSettings, run_service


def run(gateway: GatewaySettings, api: ApiSettings, process: ProcessSettings) -> None:
    run_service(serve(gateway, api), process)
