"""How a worker's process stops: drained after one SIGTERM, and at once after any other signal."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Coroutine, Iterator
from typing import Any

from baton.worker.connection import Connection

log = logging.getLogger(__name__)


class Shutdown:
    """One for the process. It may serve several workers."""

    def __init__(self, drain_timeout_s: float) -> None:
        self.connections: list[Connection] = []  # to be drained
        self._drain_timeout_s = drain_timeout_s
        self._drain_timer: asyncio.TimerHandle | None = None
        self._stop = asyncio.Event()

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain)
        loop.add_signal_handler(signal.SIGINT, self._stop.set)
        try:
            yield
        finally:
            loop.remove_signal_handler(signal.SIGTERM)
            loop.remove_signal_handler(signal.SIGINT)
            if self._drain_timer:
                self._drain_timer.cancel()

    async def until_first(self, *ends: Coroutine[Any, Any, object]) -> None:
        """Runs them until one ends or it is time to stop, and raises what that one raised."""
        tasks = [asyncio.create_task(end) for end in (*ends, self._stop.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _drain(self) -> None:
        if self._drain_timer or not [each for each in self.connections if each.leave()]:
            self._stop.set()
            return
        log.info("draining, for at most %g s", self._drain_timeout_s)
        loop = asyncio.get_running_loop()
        self._drain_timer = loop.call_later(self._drain_timeout_s, self._give_up_draining)

    def _give_up_draining(self) -> None:
        log.warning("not drained after %g s, so stopping anyway", self._drain_timeout_s)
        self._stop.set()
