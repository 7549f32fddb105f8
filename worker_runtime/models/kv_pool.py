"""The memory behind the KV blocks, and copies in and out of it."""

import math
import secrets
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worker_runtime.models.checkpoint import first_line
from worker_runtime.models.config import ModelConfig
from worker_runtime.models.sharing import CudaRegion, HostRegion, Region

DEVICE_PARCEL_BYTES = 512 << 20  # a larger parcel goes to the host, as the pool leaves little room
_PIECE_BYTES = 64 << 20  # bounds the temporary of a copy
_NONCE_BYTES = 16

# By nonce. Two workers may share a process, and CUDA lets none open its own IPC handles.
_in_this_process: "weakref.WeakValueDictionary[str, Blocks]" = weakref.WeakValueDictionary()


class Blocks:
    """Reads and writes blocks of `cache`: [layers, blocks, block_tokens, 2, kv_heads, head_dim].

    Layers come first so that one layer's attention stays within few pages. In a parcel blocks
    come first, so that its bytes can be cut between any two. Every copy is complete on return. On
    a GPU copies have their own stream, and so do not queue behind a step.
    """

    def __init__(self, cache: Tensor) -> None:
        self.cache = cache
        self.blocks = cache.shape[1]
        self.block_bytes = cache.nbytes // self.blocks
        self._stream = None
        if cache.is_cuda:
            self._stream = torch.cuda.Stream(cache.device)  # type: ignore[no-untyped-call]
        self._piece_blocks = max(1, _PIECE_BYTES // self.block_bytes)
        # A copy's cost is by the element, so take the widest that divides a block's layer.
        words = cache.flatten(2)
        wide = words.shape[2] * words.itemsize % 8 == 0
        self._by_block = words.view(torch.int64 if wide else torch.int32).transpose(0, 1)

    def gather(self, blocks: Sequence[int]) -> Tensor:
        source = self._by_block  # our own reference, in case another thread closes the pool
        with self._copying():
            index = _index(source, blocks)
            parcel = self._new_parcel(len(blocks))
            for first in range(0, len(blocks), self._piece_blocks):
                piece = slice(first, first + self._piece_blocks)
                parcel[piece].copy_(source[index[piece]])
        return parcel

    def scatter(self, parcel: Tensor, blocks: Sequence[int | None]) -> None:
        if len(parcel) != len(blocks):
            raise ValueError(f"a parcel of {len(parcel)} blocks cannot fill {len(blocks)}")
        pool = self._by_block
        with self._copying():
            for first in range(0, len(blocks), self._piece_blocks):
                piece = slice(first, first + self._piece_blocks)
                values = parcel[piece].to(self.cache.device)
                targets = {i: block for i, block in enumerate(blocks[piece]) if block is not None}
                if len(targets) < len(values):
                    values = values[list(targets)]
                pool[_index(pool, list(targets.values()))] = values

    def to_host(self, parcel: Tensor) -> Tensor:
        if parcel.is_cpu:
            return parcel
        with self._copying():
            return self._host_parcel(len(parcel)).copy_(parcel)

    def to_bytes(self, parcel: Tensor) -> bytes:
        return self.to_host(parcel).numpy().tobytes()

    def from_bytes(self, data: bytes) -> Tensor:
        count, extra = divmod(len(data), self.block_bytes)
        if extra:
            raise ValueError(f"{len(data)} bytes are not whole blocks of {self.block_bytes}")
        with self._copying():
            parcel = self._host_parcel(count)
        parcel.numpy().reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)
        return parcel

    def close(self) -> None:
        """Lets go of the memory. A copy that is under way keeps it mapped until it ends."""
        self.cache = self._by_block = self._by_block.new_empty(0, *self._by_block.shape[1:])

    def _new_parcel(self, count: int) -> Tensor:
        if count * self.block_bytes <= DEVICE_PARCEL_BYTES:
            with suppress(torch.OutOfMemoryError):
                return self._by_block.new_empty(count, *self._by_block.shape[1:])
        return self._host_parcel(count)

    def _host_parcel(self, count: int) -> Tensor:
        shape = (count, *self._by_block.shape[1:])
        return torch.empty(shape, dtype=self._by_block.dtype, pin_memory=self.cache.is_cuda)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # The current device belongs to the thread, and transfer threads have not chosen one.
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()


class PagedKvPool(Blocks):
    """This worker's blocks. A nonce follows them, by which a peer knows what it has mapped."""

    def __init__(
        self,
        config: ModelConfig,
        blocks: int,
        block_tokens: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        shape = (config.layers, blocks, block_tokens, 2, config.kv_heads, config.head_dim)
        size_bytes = math.prod(shape) * dtype.itemsize + _NONCE_BYTES
        self._region: Region = (
            CudaRegion(size_bytes, device) if device.type == "cuda" else HostRegion(size_bytes)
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


def _index(pool: Tensor, blocks: Sequence[int]) -> Tensor:
    # Checked here, because on a GPU a bad index would end the whole process.
    if len(blocks) and not 0 <= min(blocks) <= max(blocks) < len(pool):
        raise IndexError(f"blocks {min(blocks)} to {max(blocks)} in a pool of {len(pool)}")
    return torch.tensor(blocks, dtype=torch.int64, device=pool.device)
