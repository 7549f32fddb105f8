"""The toy model's KV: one 64-bit word a token, in memory that other processes can map."""

import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker_runtime.backend import Extent, HostBlocks
from worker_runtime.host.shared_memory import SharedMemory, open_shared

Blocks = NDArray[np.uint64]

_WORD = np.dtype("<u8")


class ToyPool:
    planes = 1
    pinner = None

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_tokens * _WORD.itemsize
        self._block_tokens = block_tokens
        self._memory = SharedMemory("kv", blocks * self.block_bytes)
        self.words = self._view(self._memory.data)

    def gather(self, blocks: Sequence[int]) -> Blocks:
        return self.words.take(blocks, axis=0)

    def scatter(self, buffer: Blocks, blocks: Sequence[int | None]) -> None:
        targets = [block for block in blocks if block is not None]
        if len(targets) < len(blocks):
            buffer = buffer[[block is not None for block in blocks]]
        self.words[targets] = buffer

    def new_buffer(self, blocks: int, on_host: bool) -> Blocks:
        return np.empty((blocks, self._block_tokens), _WORD)

    def copy(self, buffer: Blocks) -> Blocks:
        return buffer.copy()

    def to_host(self, buffer: Blocks) -> Blocks:
        return buffer

    def to_device(self, buffer: Blocks) -> Blocks:
        return buffer

    def from_host(self, parts: Sequence[HostBlocks]) -> Blocks:
        return np.concatenate(parts).view(_WORD)

    def into_host(self, buffer: Blocks, parts: Sequence[HostBlocks]) -> None:
        for part in parts:
            part[:], buffer = buffer[: len(part)].view(np.uint8), buffer[len(part) :]

    def bytes_of(self, buffer: Blocks) -> memoryview:
        return buffer.reshape(-1).view(np.uint8).data

    def extent(self, buffer: Blocks | None = None) -> Extent:
        words = self.words if buffer is None else buffer
        return Extent(words.ctypes.data, words.nbytes, None)

    def share(self) -> Mapping[str, Any] | None:
        return self._memory.handle()

    def attach(self, shared: Mapping[str, Any]) -> "_MappedPool":
        return _MappedPool(self._view(open_shared("kv", shared)))

    def close(self) -> None:
        self._memory.close()

    def _view(self, memory: mmap.mmap) -> Blocks:
        return np.frombuffer(memory, _WORD).reshape(-1, self._block_tokens)


class _MappedPool:
    def __init__(self, words: Blocks) -> None:
        self._words = words

    def gather(self, blocks: Sequence[int]) -> Blocks:
        return self._words.take(blocks, axis=0)

    def close(self) -> None:
        del self._words  # the mapping's only reference
