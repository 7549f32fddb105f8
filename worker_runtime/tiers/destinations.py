"""Where a copy of cached blocks goes. Blocks are named by their index in its order."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import takewhile
from typing import Any, Protocol

from worker_runtime.host.store import HostStore
from worker_runtime.memory import KvMemory


class Destination(Protocol):
    def lacking(self) -> list[int]:
        """The blocks to copy."""

    async def write(self, first: int, buffer: Any) -> int:
        """Returns how many of the buffer's leading blocks it took."""

    def finish(self) -> int:
        """Returns how many leading blocks the tier has."""

    def abandon(self) -> None: ...


class DeviceDestination:
    """The blocks that sequences hold when the order's turn comes. Make it on the model's thread."""

    def __init__(self, memory: KvMemory, hashes: Sequence[int], copiers: Executor) -> None:
        self._memory = memory
        self._hashes = hashes
        self._copiers = copiers
        self._entries = memory.manager.listed(hashes)

    def lacking(self) -> list[int]:
        size = self._memory.manager.block_tokens
        return [index for index, entry in enumerate(self._entries) if entry.filled < size]

    async def write(self, first: int, buffer: Any) -> int:
        entries, loop = self._entries[first : first + len(buffer)], asyncio.get_running_loop()
        return await loop.run_in_executor(self._copiers, self._memory.fill, entries, buffer)

    def finish(self) -> int:
        return sum(takewhile(bool, map(self._memory.manager.has, self._hashes)))

    def abandon(self) -> None:
        """What it still writes is right, and goes only to blocks that are held."""


class HostDestination:
    def __init__(self, host: HostStore, hashes: Sequence[int]) -> None:
        self._host = host
        self._save = host.begin_save(hashes)

    def lacking(self) -> list[int]:
        save, find = self._save, self._host.find
        wanted = takewhile(lambda digest: digest not in save.dropped, save.hashes)
        return [index for index, digest in enumerate(wanted) if not find(digest)]

    async def write(self, first: int, buffer: Any) -> int:
        hashes = self._save.hashes[first : first + len(buffer)]
        return await self._host.add(self._save, hashes, buffer)

    def finish(self) -> int:
        return self._host.end_save(self._save)

    def abandon(self) -> None:
        self._host.end_save(self._save, keep=False)
