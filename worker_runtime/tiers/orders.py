"""Obeys CopyBlocks, DropBlocks and ShareBlocks."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from baton.v1 import worker_pb2 as pb
from baton.worker import BlockCopy, CacheTiers, SequenceError
from worker_runtime.memory import KvMemory
from worker_runtime.tiers.copy import PipelinedCopy, Source
from worker_runtime.tiers.destinations import Destination, DeviceDestination, HostDestination
from worker_runtime.tiers.routes import Routes
from worker_runtime.transfer.cached_run import CachedRun
from worker_runtime.transfer.puller import Puller
from worker_runtime.transfer.shares import Shares

# A load's pieces are large, since a GPU takes one in about a millisecond, and each costs some
# turns of the network loop. A swap may have to wait for one of the others.
_LOAD_PIECE_BYTES = 64 * 2**20
_PIECE_BYTES = 16 * 2**20


class PagedTiers(CacheTiers):
    def __init__(self, memory: KvMemory, puller: Puller, shares: Shares) -> None:
        self._memory = memory
        self._puller = puller
        self._shares = shares
        self._routes = Routes()
        # On a GPU each thread has a stream of its own.
        self._loaders = ThreadPoolExecutor(2, "kv-load")
        self._filler = ThreadPoolExecutor(1, "kv-fill")
        self._saver = ThreadPoolExecutor(1, "kv-save")

    def copy(self, order: pb.CopyBlocks) -> BlockCopy:
        hashes = list(order.block_hashes)
        destination = self._destination(order.to, hashes)
        return PipelinedCopy(order, self._source(order, hashes), destination, self._routes)

    def drop(self, block_hashes: Sequence[int]) -> None:
        self._memory.host.drop(block_hashes)

    def share(self, order: pb.ShareBlocks) -> None:
        self._shares.add(order)

    def end_shares(self) -> None:
        self._shares.clear()

    async def close(self) -> None:
        for threads in (self._loaders, self._filler, self._saver):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)

    def _destination(self, to: int, hashes: list[int]) -> Destination:
        if to == pb.TIER_DEVICE:
            return DeviceDestination(self._memory, hashes, self._filler)
        if to != pb.TIER_HOST:
            raise SequenceError("a copy goes to the device or to the host")
        if not self._memory.host.max_cached:
            raise SequenceError("this worker has no host cache")
        return HostDestination(self._memory.host, hashes)

    def _source(self, order: pb.CopyBlocks, hashes: list[int]) -> Source:
        piece_blocks = self._memory.piece_blocks
        if order.source_address:
            return Source(partial(self._puller.read_cached, order), piece_blocks(_PIECE_BYTES))
        loads = order.to == pb.TIER_DEVICE
        read = partial(self._read_own, hashes, loads)
        return Source(read, piece_blocks(_LOAD_PIECE_BYTES if loads else _PIECE_BYTES))

    async def _read_own(self, hashes: list[int], on_host: bool, first: int, end: int) -> Any:
        def read() -> Any:
            return CachedRun(self._memory, hashes[first:end], on_host).read()

        threads = self._loaders if on_host else self._saver
        return await asyncio.get_running_loop().run_in_executor(threads, read)
