"""The model's thread. Everything that touches the model or its sequences runs here."""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class ModelThread:
    """Runs steps while there are any, and the jobs that were posted between them."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._waits: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._tick: Callable[[], float | None] = lambda: None
        self._stopping = False
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
        # Daemons, so that neither a download nor a stuck step keeps the process from exiting.
        self._waiter = threading.Thread(target=self._run_waits, name="model-waiter", daemon=True)
        self._waiter.start()
        threading.Thread(target=self._run, name="model", daemon=True).start()

    def keep_stepping(self, tick: Callable[[], float | None]) -> None:
        """`tick` is called after jobs, or after the seconds that it last returned, if any."""
        self._tick = tick

    def post(self, job: Callable[[], object]) -> None:
        """Jobs run in the order posted. One that raises ends the thread."""
        self._jobs.put(job)

    def wait_for(self, wait: Callable[[], object]) -> None:
        """Has a second thread run something that blocks, and ticks once it has."""
        self._waits.put(wait)

    def call(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """Like `post`, but the job's result or exception goes to the caller."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(job())
                except Exception as error:
                    result.set_exception(error)

        self.post(run)
        return asyncio.wrap_future(result)

    def stop(self, last_job: Callable[[], None]) -> None:
        def run() -> None:
            self._stopping = True
            self._waits.put(None)
            self._waiter.join()
            last_job()

        self.post(run)

    async def join(self) -> None:
        """Waits for the thread's end, and raises what ended it."""
        await asyncio.wrap_future(self._ended)

    def _run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _run_waits(self) -> None:
        while wait := self._waits.get():
            wait()
            self.post(lambda: None)

    def _work(self) -> None:
        wait_s: float | None = None
        while True:
            if wait_s != 0:
                self._next_job(wait_s)()
            # Only the jobs that are there now, so that a stream of them cannot hold up steps.
            for _ in range(self._jobs.qsize()):
                if not self._stopping:
                    self._jobs.get()()
            if self._stopping:
                return
            wait_s = self._tick()

    def _next_job(self, wait_s: float | None) -> Callable[[], object]:
        with contextlib.suppress(queue.Empty):
            return self._jobs.get(timeout=wait_s)
        return lambda: None
