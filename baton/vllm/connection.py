"""The plug-in's network thread. All that the engine's thread sees of it is the current epoch."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque

import grpc
import uvloop

from baton.config.settings import SettingError
from baton.errors import StartupError
from baton.net.channels import open_channel
from baton.v1 import worker_pb2 as pb
from baton.vllm.settings import PluginSettings, in_variables
from baton.worker.connection import Connection, Send

log = logging.getLogger(__name__)

RETRY_REFUSED_S = 30.0
_WELCOME_POLL_S = 0.02
_CLOSE_TIMEOUT_S = 0.5
_CANCEL_DELAY_S = 0.05  # gRPC tells the loop of a cancelled call's end a moment later
_NO_ANSWER = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE)


class Epoch:
    """One stream to the scheduler."""

    def __init__(self, send: Send) -> None:
        self.send = send
        # No limit is needed: the scheduler has at most two orders out for each live request.
        self.orders: deque[pb.Order] = deque()


class SchedulerConnection:
    """Stays attached to the scheduler. Nothing that goes wrong here reaches the engine."""

    tokenizer = None

    def __init__(self, settings: PluginSettings, hello: pb.Hello) -> None:
        self.epoch: Epoch | None = None  # only while the scheduler has welcomed it, and answers
        self.has_orders = threading.Event()
        self._hello = hello
        self._target = settings.target()
        self._silence_timeout_s = settings.silence_timeout_s
        self._connection = Connection(self._target, self)
        self._latest_epoch = Epoch(lambda report: None)
        self._watching: asyncio.Task[None] | None = None
        self._loop = uvloop.new_event_loop()
        self._dropped = asyncio.Event()  # this side ends the stream
        self._away_until_s = 0.0
        self._task = self._loop.create_task(self._stay_attached())
        self._thread = threading.Thread(target=self._run, name="baton-network", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The last reports get a moment to go out."""
        with contextlib.suppress(RuntimeError):  # the thread has already ended
            self._loop.call_soon_threadsafe(self._leave)
        self._thread.join(2 * _CLOSE_TIMEOUT_S)

    @property
    def stays_away(self) -> bool:
        return time.monotonic() < self._away_until_s

    def stay_away(self, duration_s: float) -> None:
        """Leaves the scheduler, and joins again after this long."""
        if not self.stays_away:
            log.info("baton engine is this server's worker now, and the plug-in evicts for it")
        self._away_until_s = time.monotonic() + duration_s
        with contextlib.suppress(RuntimeError):  # it was drained, and the thread has ended
            self._loop.call_soon_threadsafe(self._dropped.set)

    # What follows runs on the network thread.

    async def begin_epoch(self, send: Send) -> pb.Hello:
        self._end_epoch()
        self._latest_epoch = Epoch(send)
        self._watching = asyncio.create_task(self._watch(self._latest_epoch))
        return self._hello

    def welcome(self, welcome: pb.Welcome) -> None:
        """A self-paced worker needs nothing of it."""

    def deliver(self, orders: pb.Orders) -> None:
        self._latest_epoch.orders.extend(orders.orders)
        self.has_orders.set()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._task]))
            runner.run(asyncio.sleep(_CANCEL_DELAY_S))

    def _leave(self) -> None:
        grace_s = _CLOSE_TIMEOUT_S if self._connection.leave() else 0
        self._loop.call_later(grace_s, self._task.cancel)

    def _end_epoch(self) -> None:
        self.epoch = None
        if self._watching is not None:
            self._watching.cancel()

    async def _stay_attached(self) -> None:
        while True:
            try:
                if await self._attach():
                    return
            except (StartupError, SettingError) as error:
                log.error("vLLM schedules by itself: %s", in_variables(str(error)))
                await asyncio.sleep(RETRY_REFUSED_S)
            except Exception:
                log.exception("vLLM schedules by itself, as its link to Baton failed")
                await asyncio.sleep(RETRY_REFUSED_S)

    async def _attach(self) -> bool:
        """Returns True once drained, and False if the stream was dropped."""
        while self.stays_away:  # noqa: ASYNC110  (another thread moves the time)
            await asyncio.sleep(self._away_until_s - time.monotonic())
        self._dropped.clear()
        self._connection = Connection(self._target, self)
        attached = asyncio.create_task(self._connection.run())
        dropped = asyncio.create_task(self._dropped.wait())
        try:
            await asyncio.wait([attached, dropped], return_when=asyncio.FIRST_COMPLETED)
            if not dropped.done():
                attached.result()
            return not dropped.done()
        finally:
            self._end_epoch()
            attached.cancel()
            dropped.cancel()
            await asyncio.wait([attached])

    async def _watch(self, epoch: Epoch) -> None:
        """Shows the epoch to the engine, from its Welcome until the scheduler goes silent."""
        while not self._connection.welcomed:  # noqa: ASYNC110  (it has no event)
            await asyncio.sleep(_WELCOME_POLL_S)
        self.epoch = epoch
        async with open_channel(self._target.address, self._target.certificates) as channel:
            while await self._answers(channel):  # noqa: ASYNC110
                await asyncio.sleep(self._silence_timeout_s / 2)
        log.warning("Baton gave no answer in %g s", self._silence_timeout_s)
        self._dropped.set()

    async def _answers(self, channel: grpc.aio.Channel) -> bool:
        """A full cluster sends no orders either, and gRPC answers pings while a process hangs."""
        check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            await check(b"", timeout=self._silence_timeout_s, wait_for_ready=True)
        except grpc.aio.AioRpcError as error:
            return error.code() not in _NO_ANSWER
        return True
