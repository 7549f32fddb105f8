"""The ways in which a destination gets a range of KV from its source."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, Protocol

import grpc

from baton.v1 import kv_pb2
from baton.worker import SequenceError
from worker_runtime.memory import KvMemory
from worker_runtime.transfer import frames
from worker_runtime.transfer.peers import Peer
from worker_runtime.transfer.staging import Fetch


class Transport(Protocol):
    piece_bytes: int
    at_once: int  # pieces of one range

    async def open(self, peer: Peer, wanted: kv_pb2.KvRange) -> Fetch:
        """What fetches pieces of the range. It gives only bytes that the source has vouched for."""

    async def read_cached(self, peer: Peer, wanted: kv_pb2.KvRange) -> Any:
        """A buffer of some leading blocks of a share's range. It is empty if the first is gone."""


class GrpcTransport:
    """Streams the bytes. It works between any two workers."""

    piece_bytes = 16 * 2**20
    at_once = 2

    def __init__(self, memory: KvMemory, copier: Executor, timeout_s: float) -> None:
        self._memory = memory
        self._copier = copier
        self._timeout_s = timeout_s
        frames.keep_buffers_mapped()

    async def open(self, peer: Peer, wanted: kv_pb2.KvRange) -> Fetch:
        return partial(self._fetch, peer, wanted)

    async def read_cached(self, peer: Peer, wanted: kv_pb2.KvRange) -> Any:
        pool, loop = self._memory.pool, asyncio.get_running_loop()
        blocks = self._memory.manager.blocks_for(wanted.end - wanted.start)
        buffer = await loop.run_in_executor(self._copier, pool.new_buffer, blocks, True)
        call = peer.read(kv_pb2.ReadRequest(range=wanted))
        try:
            filled = await self._receive(call, pool.bytes_of(buffer))
        finally:
            call.cancel()
        return buffer[: filled // pool.block_bytes]

    async def _fetch(self, peer: Peer, wanted: kv_pb2.KvRange, start: int, end: int) -> Any:
        pool, loop = self._memory.pool, asyncio.get_running_loop()
        buffer = await self.read_cached(peer, part_of(wanted, start, end))
        if len(buffer) < (blocks := self._memory.manager.blocks_for(end - start)):
            filled, size = len(buffer) * pool.block_bytes, blocks * pool.block_bytes
            raise SequenceError(f"the source stopped after {filled} of {size} bytes")
        return await loop.run_in_executor(self._copier, pool.to_device, buffer)

    async def _receive(self, call: Any, into: memoryview) -> int:
        filled = 0
        while True:
            async with asyncio.timeout(self._timeout_s):
                message = await call.read()
            if message is grpc.aio.EOF:
                return filled
            data = frames.unwrap(message)
            if not data or len(data) % self._memory.pool.block_bytes:
                raise SequenceError("the source sent a piece that is not whole blocks")
            if filled + len(data) > len(into):
                raise SequenceError("the source sent more blocks than were asked for")
            into[filled : filled + len(data)] = data
            filled += len(data)


class DirectTransport:
    """Copies straight from the source's pool, and then asks whether the blocks were still its."""

    piece_bytes = 32 * 2**20
    at_once = 2

    def __init__(self, memory: KvMemory, timeout_s: float) -> None:
        self._memory = memory
        self._timeout_s = timeout_s

    async def open(self, peer: Peer, wanted: kv_pb2.KvRange) -> Fetch:
        found = await peer.stub.Locate(self._locating(wanted), timeout=self._timeout_s)
        blocks_for = self._memory.manager.blocks_for
        if len(found.blocks) != blocks_for(wanted.end - wanted.start):
            raise SequenceError("the source located another number of blocks than was asked for")
        confirm = kv_pb2.ConfirmRequest(range=wanted, version=found.version)

        async def fetch(start: int, end: int) -> Any:
            blocks = found.blocks[blocks_for(start - wanted.start) : blocks_for(end - wanted.start)]
            buffer = await self._copy(peer, found, blocks)
            await peer.stub.Confirm(confirm, timeout=self._timeout_s)
            return buffer

        return fetch

    async def read_cached(self, peer: Peer, wanted: kv_pb2.KvRange) -> Any:
        found = await peer.stub.Locate(self._locating(wanted), timeout=self._timeout_s)
        if len(found.blocks) > self._memory.manager.blocks_for(wanted.end - wanted.start):
            raise SequenceError("the source located more blocks than were asked for")
        if not found.blocks:
            return ()
        buffer = await self._copy(peer, found, found.blocks)
        confirm = kv_pb2.ConfirmRequest(range=wanted, version=found.version)
        return buffer[: (await peer.stub.Confirm(confirm, timeout=self._timeout_s)).blocks]

    def _locating(self, wanted: kv_pb2.KvRange) -> kv_pb2.LocateRequest:
        return kv_pb2.LocateRequest(range=wanted)

    async def _copy(self, peer: Peer, found: kv_pb2.LocateResponse, blocks: Sequence[int]) -> Any:
        return await peer.gather(found, blocks)


def part_of(whole: kv_pb2.KvRange, start: int, end: int) -> kv_pb2.KvRange:
    part = kv_pb2.KvRange()
    part.CopyFrom(whole)
    part.start, part.end = start, end
    return part
