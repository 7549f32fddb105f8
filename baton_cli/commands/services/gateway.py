from dataclasses import replace

from baton.cli.flags import Origin
from baton.cli.service import ProcessSettings, run_service
from baton.config.settings import SettingError
from baton.gateway import ApiSettings, CellSource, GatewaySettings, serve
from baton_cli.cells import cells_in_force


def run(
    gateway: GatewaySettings, api: ApiSettings, process: ProcessSettings, origin: Origin
) -> None:
    def in_force(settings: GatewaySettings) -> GatewaySettings:
        return replace(settings, cell=cells_in_force(settings.cell, origin))

    def read() -> tuple[str, ...]:
        settings = in_force(origin.read_again()["gateway"])
        if not settings.cell and settings.scheduler == GatewaySettings.scheduler and started.cell:
            raise SettingError("no cell is left")
        return settings.addresses

    started = in_force(gateway)
    source = CellSource(origin.file.path, read) if origin.file else None
    run_service(serve(started, api, source), process)
