"""A pull in progress. It fetches on the network loop, and writes only on the model's thread."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Engine
from baton.worker.faults import explain
from baton.worker.sequence import Sequence
from baton.worker.thread import ModelThread


class Pulling:
    """`cancel` and every write run on one thread, so nothing is written after `cancel` returns.

    That is why a released sequence's memory is free at once, however late its bytes come.
    """

    def __init__(
        self, engine: Engine, thread: ModelThread, on_end: Callable[[int, str | None], None]
    ) -> None:
        """`on_end` gets the tokens copied and the error, once, unless `cancel` comes first."""
        self.started = time.perf_counter()
        self._engine = engine
        self._thread = thread
        self._on_end = on_end
        self._live = True

    def start(self, sequence: Sequence, order: pb.Pull, loop: asyncio.AbstractEventLoop) -> None:
        self._task = asyncio.run_coroutine_threadsafe(self._fetch(sequence, order), loop)

    def cancel(self) -> None:
        self._live = False
        self._task.cancel()

    async def _fetch(self, sequence: Sequence, order: pb.Pull) -> None:
        try:
            copied = await self._engine.pull(sequence, order, self._commit)
        except Exception as error:
            self._thread.post(partial(self._end, 0, explain(error)))
        else:
            self._thread.post(partial(self._end, copied, None))

    def _commit(self, write: Callable[[], object]) -> "asyncio.Future[None]":
        self._thread.post(partial(self._write, write))
        return self._thread.call(lambda: None)

    def _write(self, write: Callable[[], object]) -> None:
        if not self._live:
            return
        try:
            write()
        except Exception as error:
            self._end(0, explain(error))

    def _end(self, copied: int, error: str | None) -> None:
        if self._live:
            self.cancel()
            self._on_end(copied, error)
