"""The OpenAI API in front of schedulers. What outlives a request is in its database."""

from baton.gateway.settings import ApiSettings, CellSource, GatewaySettings

__all__ = ["ApiSettings", "CellSource", "GatewaySettings", "serve"]


async def serve(
    settings: GatewaySettings, api: ApiSettings, source: CellSource | None = None
) -> None:
    """Runs a gateway as this process's main job, until SIGTERM or SIGINT."""
    # Commands import the settings beside this file, and should not pay for the rest.
    from baton.gateway.process import run_process

    await run_process(settings, api, source)
