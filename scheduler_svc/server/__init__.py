"""Connects the core to gRPC, clocks and OpenTelemetry."""

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.election.settings import LeaseSettings
from scheduler_svc.server.settings import ServerSettings, Source

__all__ = ["LeaseSettings", "ServerSettings", "Source", "serve"]


async def serve(
    settings: ServerSettings,
    core: CoreSettings,
    source: Source | None = None,
    leasing: LeaseSettings | None = None,
) -> None:
    """Runs a scheduler as this process's main job, until SIGTERM or SIGINT. SIGHUP reloads."""
    # Every command imports the settings beside this file, and should not pay for the rest.
    from scheduler_svc.server.process import run_process

    await run_process(settings, core, source, leasing or LeaseSettings())
