"""The OpenAI API in front of a scheduler. It keeps nothing that outlives a request."""

from baton.gateway.settings import ApiSettings, GatewaySettings

__all__ = ["ApiSettings", "GatewaySettings", "serve"]


async def serve(settings: GatewaySettings, api: ApiSettings) -> None:
    """Runs a gateway as this process's main job, until SIGTERM or SIGINT."""
    # Commands import the settings beside this file, and should not pay for the rest.
    from baton.gateway.process import run_process

    await run_process(settings, api)
