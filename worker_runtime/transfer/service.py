"""The source's side of a transfer."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from baton.v1 import kv_pb2
from worker_runtime.memory import Allocation, KvMemory, pieces
from worker_runtime.transfer import frames
from worker_runtime.transfer.cached_run import CachedRun
from worker_runtime.transfer.shares import Share, Shares

_PIECE_BYTES = 2 * 2**20
_MAX_LOCATED_BLOCKS = 4096  # of a share, in one call

# One text for every cause, so that a caller without the secret learns nothing.
_NOT_HELD = "this worker does not hold that KV, or the secret is wrong"

_Context = grpc.aio.ServicerContext[Any, Any]


class KvService:
    """It takes no lock and never holds up a step: it reads first and checks afterwards."""

    def __init__(
        self, memory: KvMemory, weights: str, nixl: Mapping[bool, kv_pb2.NixlPool] | None = None
    ) -> None:
        """`nixl` has the pools that it offers, by whether they are the host's."""
        self.shares = Shares()
        self._nixl = nixl or {}
        self._memory = memory
        self._weights = weights
        handles = {False: memory.pool.share(), True: memory.host.pool.share()}
        self._pools = {on_host: json.dumps(dict(h)) if h else "" for on_host, h in handles.items()}
        self._readers = ThreadPoolExecutor(2, "kv-read")
        frames.keep_buffers_mapped()

    def handlers(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        """As the generated code has them, but that `Read` serializes for itself."""
        unary = grpc.unary_unary_rpc_method_handler
        locate = kv_pb2.LocateRequest.FromString, kv_pb2.LocateResponse.SerializeToString
        confirm = kv_pb2.ConfirmRequest.FromString, kv_pb2.ConfirmResponse.SerializeToString
        return {
            "Read": grpc.unary_stream_rpc_method_handler(self.Read, kv_pb2.ReadRequest.FromString),
            "Locate": unary(self.Locate, *locate),
            "Confirm": unary(self.Confirm, *confirm),
        }

    async def Read(self, request: kv_pb2.ReadRequest, context: _Context) -> AsyncIterator[bytes]:
        source = await self._find(request.range, context)
        if isinstance(source, Share):
            messages = self._read_share(source, request.range, context)
        else:
            messages = self._read_attempt(source, request.range, context)
        async for message in messages:
            yield message

    async def Locate(
        self, request: kv_pb2.LocateRequest, context: _Context
    ) -> kv_pb2.LocateResponse:
        wanted = request.range
        source = await self._find(wanted, context)
        if isinstance(source, Share):
            hashes = self._hashes(source, wanted)[:_MAX_LOCATED_BLOCKS]
            run = CachedRun.in_either_tier(self._memory, hashes)
            blocks, version = run.blocks, source.note_located(wanted.start, run)
            on_host = run.on_host
        else:
            blocks = self._memory.blocks_between(source.table, wanted.start, wanted.end)
            version, on_host = source.version, False
        return kv_pb2.LocateResponse(
            pool=self._pools[on_host],
            blocks=blocks,
            version=version,
            nixl=self._nixl.get(on_host) if request.nixl else None,
            on_host=on_host,
        )

    async def Confirm(
        self, request: kv_pb2.ConfirmRequest, context: _Context
    ) -> kv_pb2.ConfirmResponse:
        source = await self._find(request.range, context)
        if isinstance(source, Share):
            intact = source.confirm(request.range.start, request.version)
            return kv_pb2.ConfirmResponse(blocks=intact)
        if source.version != request.version:
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HELD)
        return kv_pb2.ConfirmResponse()

    async def close(self) -> None:
        await asyncio.to_thread(self._readers.shutdown, cancel_futures=True)

    async def _read_attempt(
        self, allocation: Allocation, wanted: kv_pb2.KvRange, context: _Context
    ) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        for start, end in pieces(wanted.start, wanted.end, self._memory.piece_tokens(_PIECE_BYTES)):
            blocks = self._memory.blocks_between(allocation.table, start, end)
            data = await loop.run_in_executor(self._readers, self._read, blocks)
            if self._memory.allocations.get(wanted.attempt) is not allocation:
                await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HELD)
            yield data

    async def _read_share(
        self, share: Share, wanted: kv_pb2.KvRange, context: _Context
    ) -> AsyncIterator[bytes]:
        loop, hashes = asyncio.get_running_loop(), self._hashes(share, wanted)
        first, size = 0, self._memory.piece_blocks(_PIECE_BYTES)
        while piece := hashes[first : first + size]:
            blocks, data = await loop.run_in_executor(self._readers, self._read_cached, piece)
            if self.shares.find(wanted.attempt, wanted.secret) is not share:
                await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HELD)
            if not blocks:
                return
            first += blocks
            yield data

    def _read(self, blocks: list[int]) -> bytes:
        pool = self._memory.pool
        return frames.wrap(pool.bytes_of(pool.to_host(pool.gather(blocks))))

    def _read_cached(self, hashes: Sequence[int]) -> tuple[int, bytes]:
        data = CachedRun.in_either_tier(self._memory, hashes).read_bytes()
        return len(data) // self._memory.pool.block_bytes, frames.wrap(data)

    def _hashes(self, share: Share, wanted: kv_pb2.KvRange) -> Sequence[int]:
        blocks_for = self._memory.manager.blocks_for
        return share.hashes[blocks_for(wanted.start) : blocks_for(wanted.end)]

    async def _find(self, wanted: kv_pb2.KvRange, context: _Context) -> Allocation | Share:
        source = await self._authorize(wanted)
        if source is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HELD)
        block_bytes, block_tokens = self._memory.pool.block_bytes, self._memory.manager.block_tokens
        if (wanted.weights, wanted.block_bytes) != (self._weights, block_bytes):
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"this worker has the weights {self._weights} and blocks of {block_bytes} bytes",
            )
        if wanted.start % block_tokens or wanted.start > wanted.end:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"start must be a multiple of {block_tokens}, and at most end",
            )
        if isinstance(source, Share):
            tokens, state = len(source.hashes) * block_tokens, "shared"
        else:
            tokens, state = source.table.tokens, "computed"
        if wanted.end > tokens:
            await context.abort(
                grpc.StatusCode.OUT_OF_RANGE,
                f"end is {wanted.end}, and {tokens} tokens are {state}",
            )
        return source

    async def _authorize(self, wanted: kv_pb2.KvRange) -> Allocation | Share | None:
        if wanted.cached:
            return await self.shares.wait_for(wanted.attempt, wanted.secret)
        allocation = self._memory.allocations.get(wanted.attempt)
        secret = allocation.secret if allocation else b""
        if secret and hmac.compare_digest(secret, wanted.secret):
            return allocation
        return self.shares.find(wanted.attempt, wanted.secret)
