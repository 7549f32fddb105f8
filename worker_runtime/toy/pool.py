"""The toy model's KV: one 64-bit word a token, in memory that other processes can map."""

import mmap
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worker_runtime.backend import Extent

Blocks = NDArray[np.uint64]

_WORD = np.dtype("<u8")


class ToyPool:
    """On Linux it is a memfd, which has no name in any folder and so dies with its process."""

    planes = 1

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_tokens * _WORD.itemsize
        self._block_tokens = block_tokens
        self._nonce = secrets.token_hex(16)
        self._fd = -1  # to mmap, private memory
        if hasattr(os, "memfd_create"):
            self._fd = os.memfd_create(f"baton-kv-{self._nonce}")
            os.ftruncate(self._fd, blocks * self.block_bytes)
        self.words = self._view(mmap.mmap(self._fd, blocks * self.block_bytes))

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

    def bytes_of(self, buffer: Blocks) -> memoryview:
        return buffer.reshape(-1).view(np.uint8).data

    def extent(self, buffer: Blocks | None = None) -> Extent:
        words = self.words if buffer is None else buffer
        return Extent(words.ctypes.data, words.nbytes, None)

    def share(self) -> Mapping[str, Any] | None:
        if self._fd < 0:
            return None
        return {"pid": os.getpid(), "fd": self._fd, "nonce": self._nonce}

    def attach(self, shared: Mapping[str, Any]) -> "_MappedPool":
        path = f"/proc/{int(shared['pid'])}/fd/{int(shared['fd'])}"
        # On another machine, or after a restart, the same numbers may name any file at all.
        _require_pool(path, shared["nonce"])
        with open(path, "rb") as file:
            _require_pool(f"/proc/self/fd/{file.fileno()}", shared["nonce"])
            return _MappedPool(self._view(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _view(self, memory: mmap.mmap) -> Blocks:
        return np.frombuffer(memory, _WORD).reshape(-1, self._block_tokens)


class _MappedPool:
    def __init__(self, words: Blocks) -> None:
        self._words = words

    def gather(self, blocks: Sequence[int]) -> Blocks:
        return self._words.take(blocks, axis=0)

    def close(self) -> None:
        del self._words  # the mapping's only reference


def _require_pool(path: str, nonce: str) -> None:
    if os.readlink(path) != f"/memfd:baton-kv-{nonce} (deleted)":
        raise OSError(f"{path} is not the source's pool")
