"""Reads cached blocks that nothing holds: find them, copy them, and see which are still there."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from operator import is_
from typing import Any

from worker_runtime.blocks import SharedBlock
from worker_runtime.host.store import HostBlock
from worker_runtime.memory import KvMemory


class CachedRun:
    """The leading blocks of `hashes` that one tier has. Any thread may use it."""

    def __init__(self, memory: KvMemory, hashes: Sequence[int], on_host: bool) -> None:
        self.on_host = on_host
        self._memory = memory
        self._hashes = hashes
        self._find: Callable[[int], SharedBlock | HostBlock | None]
        self._find = memory.host.find if on_host else memory.manager.find
        self._entries = list(filter(None, takewhile(bool, map(self._find, hashes))))
        self.blocks = [entry.block for entry in self._entries]

    @classmethod
    def in_either_tier(cls, memory: KvMemory, hashes: Sequence[int]) -> "CachedRun":
        run = cls(memory, hashes, on_host=False)
        return run if run.blocks else cls(memory, hashes, on_host=True)

    def intact(self) -> int:
        """How many leading blocks have stayed where they were found."""
        same = map(is_, self._entries, map(self._find, self._hashes))
        return sum(takewhile(bool, same))

    def read(self) -> Any:
        """A buffer on the device, of those that were still there afterwards."""
        if not self.blocks:
            return ()
        read = self._memory.host.pool.read if self.on_host else self._memory.pool.gather
        buffer = read(self.blocks)
        return buffer[: self.intact()]

    def read_bytes(self) -> memoryview:
        """The same, as bytes."""
        pool = self._memory.pool
        if not self.blocks:
            return memoryview(b"")
        if self.on_host:
            data = self._memory.host.pool.read_bytes(self.blocks)
        else:
            data = pool.bytes_of(pool.to_host(pool.gather(self.blocks)))
        return data[: self.intact() * pool.block_bytes]
