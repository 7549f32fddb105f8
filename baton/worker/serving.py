"""A worker's life: load, attach, serve, and stop on a signal or a drain."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator

from baton.keys import check_key
from baton.tls import Certificates, Tls
from baton.tracing import Tracing
from baton.v1 import common_pb2
from baton.worker.driver import Driver
from baton.worker.engine import Engine
from baton.worker.link import Link, Target
from baton.worker.thread import ModelThread

log = logging.getLogger(__name__)

# How long a worker that is ending waits for the step in progress, and again for its collector.
_LAST_WAIT_S = 1.0


async def serve(
    load: Callable[[], Engine],
    scheduler: str,
    *,
    role: "common_pb2.Role.ValueType" = common_pb2.ROLE_MIXED,
    name: str | None = None,
    drain_timeout_s: float = 30.0,
    tls: Tls | None = None,
    key: str | Callable[[], str | None] | None = None,
) -> None:
    """Makes an engine with `load`, on the model's thread, and serves the scheduler at HOST:PORT.

    It returns once drained, by an operator or after SIGTERM, and at once on SIGINT or a second
    SIGTERM. It raises StartupError if the scheduler refuses the worker or the device breaks.
    A `key` that is a function is called for each attempt to attach, so that it can be rotated.
    """
    role_name = common_pb2.Role.Name(role).removeprefix("ROLE_").lower()
    name = name or f"{role_name}-{socket.gethostname()}-{os.getpid()}"
    if isinstance(key, str):
        check_key(key, "key")
    certificates = Certificates(tls) if tls else None
    target = Target(scheduler, certificates, key if callable(key) else lambda: key)
    worker = _Worker(drain_timeout_s)
    with worker.handling_signals():
        await worker.run(load, target, name, role)


class _Worker:
    def __init__(self, drain_timeout_s: float) -> None:
        self._drain_timeout_s = drain_timeout_s
        self._drain_timer: asyncio.TimerHandle | None = None
        self._stop = asyncio.Event()
        self._tracing = Tracing("baton-worker")
        self._thread = ModelThread()
        self._engine: Engine | None = None
        self._link: Link | None = None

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

    async def run(
        self,
        load: Callable[[], Engine],
        target: Target,
        name: str,
        role: "common_pb2.Role.ValueType",
    ) -> None:
        async def load_and_attach() -> None:
            self._engine = await self._thread.call(load)
            await self._engine.start()
            self._link = Link(target, Driver(self._engine, self._thread, name, role, self._tracing))
            await self._link.run()

        ends = (load_and_attach(), self._thread.join(), self._stop.wait())
        tasks = [asyncio.create_task(end) for end in ends]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._shut_down()
            self._tracing.close(_LAST_WAIT_S)

    async def _shut_down(self) -> None:
        if self._engine is None:
            self._thread.stop(lambda: None)
            return
        await self._engine.stop()
        self._thread.stop(self._engine.close)
        # If the thread has crashed, its error is already on the way to the caller.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._thread.join(), _LAST_WAIT_S)

    def _drain(self) -> None:
        if self._drain_timer or not (self._link and self._link.leave()):
            self._stop.set()
            return
        log.info("draining, for at most %g s", self._drain_timeout_s)
        loop = asyncio.get_running_loop()
        self._drain_timer = loop.call_later(self._drain_timeout_s, self._give_up_draining)

    def _give_up_draining(self) -> None:
        log.warning("not drained after %g s, so stopping anyway", self._drain_timeout_s)
        self._stop.set()
