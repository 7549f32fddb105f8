"""The host memory behind swaps and the host cache. It knows nothing of what its slots hold."""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from worker_runtime.backend import Extent, HostBlocks, KvPool
from worker_runtime.host.pinning import BackgroundPinning
from worker_runtime.host.shared_memory import SharedMemory, open_shared

# Pinned in one call, and the most that one transfer covers: a step's own may queue behind it.
_SEGMENT_BYTES = 16 * 2**20
_KIND = "host"


class HostPool:
    """A *slot* holds one block. On a CPU it takes memory only once it is written."""

    def __init__(self, device: KvPool, slots: int) -> None:
        self.slots = slots
        self._device = device
        self._memory = SharedMemory(_KIND, max(slots, 1) * device.block_bytes)
        self._rows = _rows_of(self._memory.data, device)
        # Two pinned ranges may not share a page.
        aligned = mmap.PAGESIZE // math.gcd(device.block_bytes, mmap.PAGESIZE)
        self._segment_slots = max(1, _SEGMENT_BYTES // (aligned * device.block_bytes)) * aligned
        self._pinning: BackgroundPinning | None = None

    def start_pinning(self, slots: int) -> None:
        """On a GPU, pins the first slots from now on, and others when they are first written."""
        if pinner := self._device.pinner:
            size, slots = self._segment_slots, min(slots, self.slots)
            segments = [self._rows[first : first + size] for first in range(0, self.slots, size)]
            self._pinning = BackgroundPinning(pinner, segments, -(-slots // size))

    def read(self, slots: Sequence[int]) -> Any:
        """Copies slots into a buffer on the device."""
        return self._device.from_host(self._parts(slots))

    def read_bytes(self, slots: Sequence[int]) -> memoryview:
        return self._rows.take(slots, axis=0).reshape(-1).data

    def write(self, buffer: Any, slots: Sequence[int]) -> None:
        self._device.into_host(buffer, self._parts(slots))
        if self._pinning:
            self._pinning.want(max(slots) // self._segment_slots + 1)

    def extent(self) -> Extent:
        return Extent(self._rows.ctypes.data, self._rows.nbytes, None)

    def share(self) -> Mapping[str, Any] | None:
        """JSON data for a `MappedHostPool` in another process on this machine, if any can."""
        return self._memory.handle()

    def close(self) -> None:
        if self._pinning:
            self._pinning.close()
        self._memory.close()

    def _parts(self, slots: Sequence[int]) -> list[HostBlocks]:
        """Runs of neighbours within segments: CUDA refuses a copy across two pinned ranges."""
        runs: list[list[int]] = []
        for slot in slots:
            if runs and runs[-1][1] == slot and slot % self._segment_slots:
                runs[-1][1] += 1
            else:
                runs.append([slot, slot + 1])
        return [self._rows[first:end] for first, end in runs]


class MappedHostPool:
    """Another process's host memory, mapped for reading. Raises OSError if it cannot be."""

    def __init__(self, device: KvPool, shared: Mapping[str, Any]) -> None:
        self._device = device
        self._rows = _rows_of(open_shared(_KIND, shared), device)

    def gather(self, blocks: Sequence[int]) -> Any:
        buffer = self._device.new_buffer(len(blocks), on_host=True)
        into = np.frombuffer(self._device.bytes_of(buffer), np.uint8).reshape(len(blocks), -1)
        for row, slot in zip(into, blocks, strict=True):
            row[:] = self._rows[slot]
        return buffer

    def close(self) -> None:
        del self._rows  # the mapping's only reference


def _rows_of(memory: mmap.mmap, device: KvPool) -> HostBlocks:
    return np.frombuffer(memory, np.uint8).reshape(-1, device.block_bytes)
