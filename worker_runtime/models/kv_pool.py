"""The memory behind the KV blocks, and copies in and out of it."""

import math
import secrets
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker_runtime.backend import Extent, HostBlocks
from worker_runtime.models.checkpoint.config import ModelShape
from worker_runtime.models.checkpoint.files import first_line
from worker_runtime.models.pinning import CudaPinner
from worker_runtime.models.sharing import CudaRegion, HostRegion, Region

_NONCE_BYTES = 16

_per_thread = threading.local()
# By nonce. Two workers may share a process, and CUDA lets none open its own IPC handles.
_in_this_process: "weakref.WeakValueDictionary[str, Blocks]" = weakref.WeakValueDictionary()


def cache_shape(config: ModelShape, blocks: int, block_tokens: int) -> tuple[int, ...]:
    return (config.layers, blocks, block_tokens, 2, config.kv_heads, config.head_dim)


class Blocks:
    """Reads and writes blocks of `cache`: [layers, blocks, block_tokens, 2, kv_heads, head_dim].

    Layers come first so that one layer's attention stays within few pages. In a buffer blocks
    come first, so that its bytes can be cut between any two. Every copy is complete on return. On
    a GPU each thread copies on a stream of its own, and so waits for neither a step nor another.
    """

    def __init__(self, cache: Tensor) -> None:
        self.cache = cache
        self.planes, self.blocks = cache.shape[:2]
        self.block_bytes = cache.nbytes // self.blocks
        self.pinner = CudaPinner(cache.device) if cache.is_cuda else None
        self._device = cache.device
        # A copy's cost is by the element, so take the widest that divides a block's layer.
        rows = cache.flatten(2).flatten(0, 1)
        wide = rows.shape[1] * rows.itemsize % 8 == 0
        self._rows = rows.view(torch.int64 if wide else torch.int32)  # a block's layer each

    def gather(self, blocks: Sequence[int]) -> Tensor:
        rows = self._rows  # our own reference, in case another thread closes the pool
        with self._copying():
            buffer = rows.index_select(0, self._index(rows, blocks))
        return buffer.view(len(blocks), self.planes, rows.shape[1])

    def scatter(self, buffer: Tensor, blocks: Sequence[int | None]) -> None:
        if len(buffer) != len(blocks):
            raise ValueError(f"a buffer of {len(buffer)} blocks cannot fill {len(blocks)}")
        rows = self._rows
        targets = {index: block for index, block in enumerate(blocks) if block is not None}
        with self._copying():
            values = buffer.to(self._device)
            if len(targets) < len(values):
                values = values[list(targets)]
            rows[self._index(rows, list(targets.values()))] = values.flatten(0, 1)

    def new_buffer(self, blocks: int, on_host: bool) -> Tensor:
        shape = (blocks, self.planes, self._rows.shape[1])
        with self._copying():
            if on_host:
                return torch.empty(shape, dtype=self._rows.dtype, pin_memory=self._rows.is_cuda)
            return self._rows.new_empty(shape)

    def copy(self, buffer: Tensor) -> Tensor:
        with self._copying():
            return buffer.clone()

    def to_host(self, buffer: Tensor) -> Tensor:
        if buffer.is_cpu:
            return buffer
        with self._copying():
            return self.new_buffer(len(buffer), on_host=True).copy_(buffer)

    def to_device(self, buffer: Tensor) -> Tensor:
        with self._copying():
            return buffer.to(self._device)

    def from_host(self, parts: Sequence[HostBlocks]) -> Tensor:
        rows, blocks = self._rows, sum(map(len, parts))
        with self._copying():
            buffer = rows.new_empty((blocks, self.planes, rows.shape[1]))
            for piece, part in _beside(buffer, parts):
                piece.copy_(part, non_blocking=True)
        return buffer

    def into_host(self, buffer: Tensor, parts: Sequence[HostBlocks]) -> None:
        with self._copying():
            for piece, part in _beside(buffer, parts):
                part.copy_(piece, non_blocking=True)

    def bytes_of(self, buffer: Tensor) -> memoryview:
        return buffer.numpy().reshape(-1).view(np.uint8).data

    def extent(self, buffer: Tensor | None = None) -> Extent:
        memory = self._rows if buffer is None else buffer
        return Extent(memory.data_ptr(), memory.nbytes, memory.device.index)

    def close(self) -> None:
        """Lets go of the memory. A copy that is under way keeps it mapped until it ends."""
        self.cache = self._rows = self._rows.new_empty(0, self._rows.shape[1])

    def _index(self, rows: Tensor, blocks: Sequence[int]) -> Tensor:
        """The rows of the blocks, in a buffer's order."""
        # Checked here, because on a GPU a bad index would end the whole process.
        count = len(rows) // self.planes
        if len(blocks) and not 0 <= min(blocks) <= max(blocks) < count:
            raise IndexError(f"blocks {min(blocks)} to {max(blocks)} in a pool of {count}")
        index = np.array(blocks, np.int64)[:, None] + np.arange(self.planes) * count
        return torch.from_numpy(index.reshape(-1)).to(self._device)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self._device.type != "cuda":
            yield
            return
        # The current device belongs to the thread, and transfer threads have not chosen one.
        torch.cuda.set_device(self._device)
        streams = vars(_per_thread).setdefault("streams", {})
        if self._device not in streams:
            # torch lends streams from one small pool for each priority, and steps use the other.
            streams[self._device] = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(streams[self._device]):
            yield
        streams[self._device].synchronize()


def _beside(buffer: Tensor, parts: Sequence[HostBlocks]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part with its piece of the buffer, both as bytes."""
    pieces = torch.split(buffer.flatten(1).view(torch.uint8), [len(part) for part in parts])
    return zip(pieces, map(torch.from_numpy, parts), strict=True)


class PagedKvPool(Blocks):
    """This worker's blocks. A nonce follows them, by which a peer knows what it has mapped."""

    def __init__(
        self,
        config: ModelShape,
        blocks: int,
        block_tokens: int,
        device: torch.device,
        dtype: torch.dtype,
        cuda_ipc: bool = True,
    ) -> None:
        shape = cache_shape(config, blocks, block_tokens)
        size_bytes = math.prod(shape) * dtype.itemsize + _NONCE_BYTES
        self._region: Region = (
            CudaRegion(size_bytes, device, cuda_ipc)
            if device.type == "cuda"
            else HostRegion(size_bytes)
        )
        self._layout = [device.type, str(dtype), config.layers, *shape[2:]]
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self._region.data[-_NONCE_BYTES:] = torch.tensor(list(self._nonce), dtype=torch.uint8)
        super().__init__(self._region.data[:-_NONCE_BYTES].view(dtype).view(shape))
        _in_this_process[self._nonce.hex()] = self

    def share(self) -> Mapping[str, Any] | None:
        with self._copying():
            handle = self._region.handle()
        return {"layout": self._layout, "nonce": self._nonce.hex(), "handle": handle}

    def attach(self, shared: Mapping[str, Any]) -> Blocks:
        try:
            if shared["layout"] != self._layout:
                raise OSError(f"the peer's KV layout is {shared['layout']}, not {self._layout}")
            neighbour = _in_this_process.get(shared["nonce"])
            if neighbour and neighbour.cache.device == self.cache.device:
                return Blocks(neighbour.cache)
            with self._copying():
                data = self._region.open(shared["handle"])
                nonce = bytes(data[-_NONCE_BYTES:].tolist())
            if nonce.hex() != shared["nonce"]:
                raise OSError("the mapped memory is not the peer's KV pool")
            layers, _, *block = self.cache.shape
            return Blocks(data[:-_NONCE_BYTES].view(self.cache.dtype).view(layers, -1, *block))
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise OSError(f"cannot map the peer's KV pool: {first_line(error)}") from error

    def close(self) -> None:
        _in_this_process.pop(self._nonce.hex(), None)
        super().close()
        self._region.close()
