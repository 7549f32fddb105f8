"""The blocking client.

It uses gRPC's threaded API and no event loop, because grpc.aio supports only one loop a process.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

import grpc

from baton.client import calls
from baton.client.base import BaseClient
from baton.client.blocking import Blocking
from baton.client.multiplexer import DEADLINE_GRACE_S, Multiplexer
from baton.client.results import BatonError, Piece
from baton.client.state import RequestState
from baton.client.stream import BaseStream
from baton.net.channels import open_blocking_channel
from baton.v1 import scheduler_pb2


class Stream(BaseStream, Blocking):
    def __init__(
        self, session: Multiplexer, lock: "threading.RLock", start: scheduler_pb2.Start
    ) -> None:
        self._updated = threading.Condition(lock)
        state = RequestState(start, time.monotonic(), self._updated.notify_all)
        super().__init__(session, lock, state)

    async def _wait(self) -> None:
        left_s = self._state.deadline_s + DEADLINE_GRACE_S - time.monotonic()
        if left_s > 0:
            self._updated.wait(min(left_s, 3600))
        else:
            self._multiplexer.expire(self._state)

    def __iter__(self) -> Iterator[Piece]:
        try:
            while piece := self.read():
                yield piece
        finally:
            self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        # At exit the lock may be held by a thread that will never run again.
        if self._state.outcome is None and not sys.is_finalizing():
            self.cancel()


class Client(BaseClient[Stream], Blocking):
    """A connection to a scheduler, which any number of threads may share."""

    def close(self) -> None:
        """Cancels the open requests and closes the connection."""
        with self._lock:
            self._multiplexer.close()
        self._channel.close()
        self._driver.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make_waker(self) -> Callable[[], None]:
        # Reentrant, because the garbage collector may drop a stream on a thread that holds it.
        self._lock: threading.RLock = threading.RLock()
        self._work = threading.Condition(self._lock)
        return self._work.notify_all

    def _connect(self) -> grpc.Channel:
        self._channel = open_blocking_channel(self.address, self._certificates, calls.OPTIONS)
        self._driver = threading.Thread(target=self._drive, name="baton-client", daemon=True)
        self._driver.start()
        return self._channel

    def _open_stream(self, start: scheduler_pb2.Start) -> Stream:
        return Stream(self._multiplexer, self._lock, start)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251  (there is no loop to block)

    def _drive(self) -> None:
        while True:
            ended = threading.Event()
            with self._lock:
                while not self._multiplexer.closed:
                    if (wait_s := self._multiplexer.connect_in_s(time.monotonic())) == 0:
                        break
                    self._work.wait(wait_s)
                else:
                    return
                call = self._stub.GenerateMany(self._commands(ended), metadata=self._metadata)
            error = self._read(call)
            with self._lock:
                ended.set()
                self._work.notify_all()
                self._multiplexer.call_ended(error, time.monotonic())

    def _read(self, call: Iterator[scheduler_pb2.GenerateManyResponse]) -> BatonError:
        """Reads one GenerateMany call, and returns why it ended."""
        try:
            for response in call:
                with self._lock:
                    self._multiplexer.receive(response, time.monotonic())
        except grpc.RpcError as error:
            return calls.stream_error(error, self.address, self._certificates)
        return calls.unreachable(self.address, "it ended the stream")

    def _commands(self, ended: threading.Event) -> Iterator[scheduler_pb2.GenerateManyRequest]:
        """What to write. gRPC runs this on a thread of its own, which can outlive the call."""
        while True:
            with self._lock:
                if ended.is_set():
                    return
                if (commands := self._multiplexer.commands(time.monotonic())) is None:
                    self._work.wait(self._multiplexer.retry_in_s(time.monotonic()))
                    continue
            yield commands
