"""The ways in which a destination gets a range of KV from its source."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple, Protocol

import grpc

from baton.v1 import kv_pb2
from baton.worker import SequenceError
from worker_runtime.memory import KvMemory, pieces
from worker_runtime.transfer.peers import Peer

_LOCAL_PIECE_BYTES = 64 * 2**20


class Piece(NamedTuple):
    """The next blocks of a range. They take no device memory until `stage` makes their parcel."""

    blocks: int
    stage: Callable[[], Awaitable[Any]]


class Transport(Protocol):
    def fetch(self, peer: Peer, wanted: kv_pb2.KvRange) -> AsyncGenerator[Piece, None]:
        """The range's pieces, in order. A staged parcel is one that the source has vouched for."""


class GrpcTransport:
    """Streams the bytes. It works between any two workers."""

    def __init__(self, memory: KvMemory, copier: Executor, timeout_s: float) -> None:
        self._pool = memory.pool
        self._copier = copier
        self._timeout_s = timeout_s

    async def fetch(self, peer: Peer, wanted: kv_pb2.KvRange) -> AsyncGenerator[Piece, None]:
        call: Any = peer.stub.Read(kv_pb2.ReadRequest(range=wanted))
        try:
            while True:
                async with asyncio.timeout(self._timeout_s):
                    response = await call.read()
                if response is grpc.aio.EOF:
                    return
                data = response.data
                blocks, rest = divmod(len(data), self._pool.block_bytes)
                if rest or not blocks:
                    raise SequenceError("the source sent a piece that is not whole blocks")
                yield Piece(blocks, partial(self._stage, data))
        finally:
            call.cancel()

    async def _stage(self, data: bytes) -> Any:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._copier, self._pool.from_bytes, data)


class LocalTransport:
    """Copies straight from the source's pool, and then asks whether the blocks were still its."""

    def __init__(self, memory: KvMemory, timeout_s: float) -> None:
        self._piece_blocks = memory.piece_tokens(_LOCAL_PIECE_BYTES) // memory.manager.block_tokens
        self._timeout_s = timeout_s

    async def fetch(self, peer: Peer, wanted: kv_pb2.KvRange) -> AsyncGenerator[Piece, None]:
        request = kv_pb2.LocateRequest(range=wanted)
        found = await peer.stub.Locate(request, timeout=self._timeout_s)
        confirm = kv_pb2.ConfirmRequest(range=wanted, version=found.version)
        for first, last in pieces(0, len(found.blocks), self._piece_blocks):
            stage = partial(self._stage, peer, found.pool, found.blocks[first:last], confirm)
            yield Piece(last - first, stage)

    async def _stage(
        self, peer: Peer, shared_pool: str, blocks: Sequence[int], confirm: kv_pb2.ConfirmRequest
    ) -> Any:
        parcel = await peer.gather(shared_pool, blocks)
        await peer.stub.Confirm(confirm, timeout=self._timeout_s)
        return parcel
