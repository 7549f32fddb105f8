"""A gateway as a process's main job: its signals, and its end."""

import asyncio
import contextlib
import logging
import signal

from baton.gateway.app import running
from baton.gateway.settings import ApiSettings, CellSource, GatewaySettings
from baton.interpreter import tune_interpreter
from baton.net.channels import join_address
from baton.net.security import is_loopback

log = logging.getLogger(__name__)


async def run_process(
    settings: GatewaySettings, api: ApiSettings, source: CellSource | None
) -> None:
    """The first signal lets open requests finish, and a second cuts them off."""
    serving, stop = asyncio.Event(), asyncio.Event()
    task = asyncio.create_task(_serve(settings, api, source, serving, stop))

    def on_signal() -> None:
        if stop.is_set() or not serving.is_set():
            task.cancel()
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def _serve(
    settings: GatewaySettings,
    api: ApiSettings,
    source: CellSource | None,
    serving: asyncio.Event,
    stop: asyncio.Event,
) -> None:
    reload = asyncio.Event()
    if source:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    async with running(settings, api, source=source, reload=reload) as port:
        tune_interpreter()
        serving.set()
        url = f"{'https' if settings.https_cert else 'http'}://{join_address(settings.host, port)}"
        behind = "the cells" if settings.cell else "the scheduler"
        addresses = ", ".join(settings.addresses)
        log.info("serving the OpenAI API at %s/v1 for %s at %s", url, behind, addresses)
        if not settings.https_cert and not is_loopback(settings.host):
            log.warning("there is no --https-cert, so prompts and keys arrive in plain text")
        await stop.wait()
        log.info("stopping; open requests have %g s to finish", settings.drain_timeout_s)
