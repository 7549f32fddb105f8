"""Brings KV to the device in pieces: private copies, made beside the steps and then landed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from worker_runtime.memory import KvMemory, Parcel

# Parcels wait in device memory until the model's thread lands them.
_STAGING_BYTES = 128 * 2**20

# The pool's parcel of the tokens from a start to an end.
Fetch = Callable[[int, int], Awaitable[Any]]
Landed = asyncio.Future[None]
Land = Callable[[Parcel], Landed]


class Staging:
    """All that move through one of these share its room."""

    def __init__(self, memory: KvMemory) -> None:
        self._memory = memory
        self._staged_bytes = 0
        self._unstaged = asyncio.Event()

    async def move(
        self, spans: Iterable[tuple[int, int]], fetch: Fetch, land: Land, at_once: int = 1
    ) -> Landed | None:
        """Hands `land` each span in order, and returns what it gave for the last.

        It waits for no landing, or on a CPU each piece would take a step.
        """
        turns = asyncio.Semaphore(at_once)
        last: asyncio.Task[Landed] | None = None
        try:
            async with asyncio.TaskGroup() as group:
                for start, end in spans:
                    size = (
                        self._memory.manager.blocks_for(end - start) * self._memory.pool.block_bytes
                    )
                    await turns.acquire()
                    await self._room_for(size)
                    last = group.create_task(_hand_over(start, end, fetch, land, last))
                    self._staged_bytes += size
                    last.add_done_callback(partial(self._handed_over, size, turns))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return last.result() if last else None

    async def _room_for(self, size: int) -> None:
        while self._staged_bytes and self._staged_bytes + size > _STAGING_BYTES:
            self._unstaged.clear()
            await self._unstaged.wait()

    def _handed_over(self, size: int, turns: asyncio.Semaphore, task: asyncio.Task[Landed]) -> None:
        turns.release()
        if task.cancelled() or task.exception():
            self._unstage(size)
        else:
            task.result().add_done_callback(lambda _: self._unstage(size))

    def _unstage(self, size: int) -> None:
        self._staged_bytes -= size
        self._unstaged.set()


async def _hand_over(
    start: int, end: int, fetch: Fetch, land: Land, before: asyncio.Task[Landed] | None
) -> Landed:
    parcel = Parcel(start, end, await fetch(start, end))
    if before:
        await before
    return land(parcel)
