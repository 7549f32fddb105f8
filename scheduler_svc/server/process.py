"""A scheduler as a process's main job: its signals, and its end."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Coroutine
from functools import partial
from typing import Any

from baton.errors import StartupError
from baton.interpreter import tune_interpreter
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.app import running
from scheduler_svc.server.election.settings import LeaseSettings
from scheduler_svc.server.settings import ServerSettings, Source

log = logging.getLogger(__name__)

_STOPPING = "stopping; clients will resume their requests elsewhere"


async def run_process(
    settings: ServerSettings, core: CoreSettings, source: Source | None, leasing: LeaseSettings
) -> None:
    stop, reload, crashes = asyncio.Event(), asyncio.Event(), []

    def crash(error: Exception) -> None:
        log.error("the scheduler failed", exc_info=error)
        crashes.append(error)
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
    serving = partial(running, crash=crash, source=source, reload=reload)
    if leasing.lease:
        # It needs the kubernetes extra, which is slow to import.
        from scheduler_svc.server.election.leadership import run_with_election

        tune_interpreter()
        await _until(stop, run_with_election(settings, core, source, leasing, serving))
    else:
        async with serving(settings, core):
            tune_interpreter()
            await stop.wait()
            log.info(_STOPPING)
    if crashes:
        raise StartupError(f"the scheduler stopped on an internal error: {crashes[0]!r}")


async def _until(stop: asyncio.Event, work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: stop.set())
    await stop.wait()
    if task.cancel():
        log.info(_STOPPING)
    with contextlib.suppress(asyncio.CancelledError):
        await task
