"""The client for asyncio."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Self

import grpc

from baton.client import calls
from baton.client.base import BaseClient
from baton.client.blocking import NonBlocking
from baton.client.multiplexer import DEADLINE_GRACE_S, Multiplexer
from baton.client.results import BatonError, Piece
from baton.client.state import RequestState
from baton.client.stream import BaseStream
from baton.net.channels import open_channel, real_error, stop_writing_at_end
from baton.v1 import scheduler_pb2


class AsyncStream(BaseStream, NonBlocking):
    def __init__(self, session: Multiplexer, start: scheduler_pb2.Start) -> None:
        self._loop = asyncio.get_running_loop()
        self._updated = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        state = RequestState(start, time.monotonic(), self._updated.set)
        super().__init__(session, contextlib.nullcontext(), state)
        self._set_timer()

    @property
    def received(self) -> int:
        """Tokens, or pieces of a reply, that have arrived. Some may be unread."""
        return len(self._state.replies or self._state.token_ids)

    @property
    def weights(self) -> str:
        """The fingerprint of the weights that must finish the answer. Empty until it begins."""
        return self._state.weights if self._state.token_ids else ""

    @property
    def stranded(self) -> bool:
        """Whether it waits for its scheduler to come back, or to have room for it again."""
        return self._state.stranded

    @property
    def movable(self) -> bool:
        """Whether it is unfinished, and another scheduler could go on from what has arrived."""
        state = self._state
        return state.outcome is None and state.finish_at is None and state.resumable

    def move_to(self, client: "AsyncClient") -> None:
        """Cancels the request at its scheduler and resumes it at another. Reading just goes on."""
        if not self.movable:
            raise ValueError("the request has ended, or its reply cannot be resumed")
        client._multiplexer.check_open()
        self._multiplexer.withdraw(self._state)
        self._multiplexer = client._multiplexer
        self._multiplexer.submit(self._state)
        self._set_timer()

    def on_error(self, handler: Callable[[BatonError], bool] | None) -> None:
        """The handler sees an error before it ends the request, and says True if it moved it."""
        self._state.on_error = handler

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._state.start.timeout_ms:
            delay_s = self._state.deadline_s - time.monotonic() + DEADLINE_GRACE_S
            self._timer = self._loop.call_later(delay_s, self._multiplexer.expire, self._state)

    async def _wait(self) -> None:
        self._updated.clear()
        await self._updated.wait()

    async def __aiter__(self) -> AsyncIterator[Piece]:
        try:
            while piece := await self.read():
                yield piece
        finally:
            self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # The garbage collector may run on any thread.
        if self._loop.is_closed():
            return
        if self._timer:
            self._loop.call_soon_threadsafe(self._timer.cancel)
        if self._state.outcome is None:
            self._loop.call_soon_threadsafe(self._multiplexer.cancel, self._state)


class AsyncClient(BaseClient[AsyncStream], NonBlocking):
    """A connection to a scheduler. Make it inside the event loop that will use it."""

    @property
    def heard_at_s(self) -> float:
        """The `time.monotonic()` at which the scheduler last sent news of any request."""
        return self._multiplexer.heard_at_s

    async def close(self) -> None:
        """Cancels the open requests and closes the connection."""
        self._multiplexer.close()
        self._driver.cancel()
        await asyncio.wait([self._driver])
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _make_waker(self) -> Callable[[], None]:
        self._work = asyncio.Event()
        return self._work.set

    def _connect(self) -> grpc.aio.Channel:
        loop = asyncio.get_running_loop()
        self._channel = open_channel(self.address, self._certificates, calls.OPTIONS)
        self._driver = loop.create_task(self._drive())
        return self._channel

    def _open_stream(self, start: scheduler_pb2.Start) -> AsyncStream:
        return AsyncStream(self._multiplexer, start)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _drive(self) -> None:
        while True:
            while (wait_s := self._multiplexer.connect_in_s(time.monotonic())) != 0:
                await self._wait_for_work(wait_s)
            self._multiplexer.call_ended(await self._run_call(), time.monotonic())

    async def _run_call(self) -> BatonError:
        """Runs one GenerateMany call, and returns why it ended."""
        call = self._stub.GenerateMany(metadata=self._metadata)
        writer = asyncio.create_task(self._write(call))
        stop_writing_at_end(call, writer)
        try:
            async for response in call:
                self._multiplexer.receive(response, time.monotonic())
        except grpc.aio.AioRpcError as error:
            return calls.stream_error(
                await real_error(call, error), self.address, self._certificates
            )
        finally:
            writer.cancel()
            call.cancel()
        return calls.unreachable(self.address, "it ended the stream")

    async def _write(self, call: "grpc.aio.StreamStreamCall[Any, Any]") -> None:
        # A write fails only when the call has, and the reading side reports that.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                if commands := self._multiplexer.commands(time.monotonic()):
                    await call.write(commands)
                else:
                    await self._wait_for_work(self._multiplexer.retry_in_s(time.monotonic()))

    async def _wait_for_work(self, wait_s: float | None) -> None:
        self._work.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await self._work.wait()
