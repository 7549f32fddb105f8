"""A scheduler as a process's main job: its signals, and its end."""

import asyncio
import logging
import signal

from baton.errors import StartupError
from baton.interpreter import tune_interpreter
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.app import running
from scheduler_svc.server.settings import ServerSettings, Source

log = logging.getLogger(__name__)


async def run_process(settings: ServerSettings, core: CoreSettings, source: Source | None) -> None:
    stop, reload, crashes = asyncio.Event(), asyncio.Event(), []

    def crash(error: Exception) -> None:
        log.error("the scheduler failed", exc_info=error)
        crashes.append(error)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    async with running(settings, core, crash, source, reload):
        tune_interpreter()
        await stop.wait()
        log.info("stopping; clients will resume their requests elsewhere")
    if crashes:
        raise StartupError(f"the scheduler stopped on an internal error: {crashes[0]!r}")
