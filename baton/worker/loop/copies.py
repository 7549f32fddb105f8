"""Pulls, prefetches and swaps. They run on the network loop, and write on the model's thread."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable
from functools import partial

from baton.worker.engine import Commit
from baton.worker.loop.errors import describe_error
from baton.worker.loop.thread import ModelThread

Job = Callable[[], object]
Copy = Callable[[Commit], Awaitable[int | None]]


class WriteBarrier:
    """Holds writes back while a step under way may still write memory that has been freed.

    That is so after a sequence has sampled a stop token, if the next step was launched with it.
    Later steps queue behind that one on the device, and only a copy could get in before it.
    """

    def __init__(self, thread: ModelThread) -> None:
        self._thread = thread
        self._held: list[Job] | None = None

    def post(self, job: Job) -> None:
        """From any thread. Jobs run on the model's, in order."""
        self._thread.post(partial(self.admit, job))

    def close(self) -> None:
        self._held = self._held or []

    def open(self) -> None:
        held, self._held = self._held, None
        for job in held or ():
            job()

    def admit(self, job: Job) -> None:
        """On the model's thread. The job runs at once, unless the barrier is closed."""
        if self._held is None:
            job()
        else:
            self._held.append(job)


class KvCopy:
    """`cancel` and every write run on one thread, so nothing is written after `cancel` returns.

    That is why a released sequence's memory is free at once, however late its bytes come.
    """

    def __init__(
        self,
        copy: Copy,
        loop: asyncio.AbstractEventLoop,
        post: Callable[[Job], None],
        on_end: Callable[["KvCopy", str | None], None],
    ) -> None:
        """Starts it. `on_end` gets the error, if any, once, unless `cancel` comes first."""
        self.started_s = time.monotonic()
        self.copied_tokens = 0
        self._post = post
        self._on_end = on_end
        self._live = True
        self._task = asyncio.run_coroutine_threadsafe(self._run(copy), loop)

    def cancel(self) -> None:
        self._live = False
        self._task.cancel()

    async def _run(self, copy: Copy) -> None:
        try:
            self.copied_tokens = await copy(self._commit) or 0
        except Exception as error:
            if self._live:  # or it only found its sequence gone, before the cancel reached it
                self._post(partial(self._end, describe_error(error)))
        else:
            self._post(partial(self._end, None))

    def _commit(self, write: Job) -> "asyncio.Future[None]":
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()  # a waiter that gives up must leave no gap
        self._post(partial(self._write, write, done))
        return asyncio.wrap_future(done)

    def _write(self, write: Job, done: "concurrent.futures.Future[None]") -> None:
        try:
            if self._live:
                write()
        except Exception as error:
            self._end(describe_error(error))
        done.set_result(None)

    def _end(self, error: str | None) -> None:
        if self._live:
            self.cancel()
            self._on_end(self, error)
