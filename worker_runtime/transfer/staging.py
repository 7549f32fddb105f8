"""Brings KV to the device in pieces: private copies, made beside the steps and then written."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from worker_runtime.memory import KvBuffer, KvMemory

# Buffers wait in device memory until the model's thread writes them.
_STAGING_BYTES = 128 * 2**20

# The pool's buffer of the tokens from a start to an end.
Fetch = Callable[[int, int], Awaitable[Any]]
Written = asyncio.Future[None]
Write = Callable[[KvBuffer], Written]


class Staging:
    """All that move through one of these share its room."""

    def __init__(self, memory: KvMemory) -> None:
        self._memory = memory
        self._staged_bytes = 0
        self._unstaged = asyncio.Event()

    async def move(
        self, spans: Iterable[tuple[int, int]], fetch: Fetch, write: Write, at_once: int = 1
    ) -> Written | None:
        """Hands `write` each span in order, and returns what it gave for the last.

        It waits for no write, or on a CPU each piece would take a step.
        """
        slots = asyncio.Semaphore(at_once)
        last: asyncio.Task[Written] | None = None
        try:
            async with asyncio.TaskGroup() as group:
                for start, end in spans:
                    size = (
                        self._memory.manager.blocks_for(end - start) * self._memory.pool.block_bytes
                    )
                    await slots.acquire()
                    await self._room_for(size)
                    last = group.create_task(_fetch_and_write(start, end, fetch, write, last))
                    self._staged_bytes += size
                    last.add_done_callback(partial(self._piece_done, size, slots))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return last.result() if last else None

    async def _room_for(self, size: int) -> None:
        while self._staged_bytes and self._staged_bytes + size > _STAGING_BYTES:
            self._unstaged.clear()
            await self._unstaged.wait()

    def _piece_done(self, size: int, slots: asyncio.Semaphore, task: asyncio.Task[Written]) -> None:
        slots.release()
        if task.cancelled() or task.exception():
            self._unstage(size)
        else:
            task.result().add_done_callback(lambda _: self._unstage(size))

    def _unstage(self, size: int) -> None:
        self._staged_bytes -= size
        self._unstaged.set()


async def _fetch_and_write(
    start: int, end: int, fetch: Fetch, write: Write, before: asyncio.Task[Written] | None
) -> Written:
    buffer = KvBuffer(start, end, await fetch(start, end))
    if before:
        await before
    return write(buffer)
