"""The source's side of a transfer."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from baton.v1 import kv_pb2
from worker_runtime.memory import Allocation, KvMemory, pieces
from worker_runtime.transfer import frames

_PIECE_BYTES = 2 * 2**20

# One text for every cause, so that a caller without the secret learns nothing.
_NOT_HELD = "this worker does not hold that KV, or the secret is wrong"

_Context = grpc.aio.ServicerContext[Any, Any]


class KvService:
    """It takes no lock and never holds up a step: it reads first and checks afterwards."""

    def __init__(self, memory: KvMemory, weights: str, nixl: kv_pb2.NixlPool | None = None) -> None:
        self._nixl = nixl
        self._memory = memory
        self._weights = weights
        shared = memory.pool.share()
        self._shared_pool = json.dumps(dict(shared)) if shared else ""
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
        wanted = request.range
        allocation = await self._find(wanted, context)
        loop = asyncio.get_running_loop()
        for start, end in pieces(wanted.start, wanted.end, self._memory.piece_tokens(_PIECE_BYTES)):
            blocks = self._memory.blocks_between(allocation.table, start, end)
            data = await loop.run_in_executor(self._readers, self._read, blocks)
            if self._memory.allocations.get(wanted.attempt) is not allocation:
                await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HELD)
            yield data

    async def Locate(
        self, request: kv_pb2.LocateRequest, context: _Context
    ) -> kv_pb2.LocateResponse:
        wanted = request.range
        allocation = await self._find(wanted, context)
        blocks = self._memory.blocks_between(allocation.table, wanted.start, wanted.end)
        return kv_pb2.LocateResponse(
            pool=self._shared_pool,
            blocks=blocks,
            version=allocation.version,
            nixl=self._nixl if request.nixl else None,
        )

    async def Confirm(
        self, request: kv_pb2.ConfirmRequest, context: _Context
    ) -> kv_pb2.ConfirmResponse:
        allocation = await self._find(request.range, context)
        if allocation.version != request.version:
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HELD)
        return kv_pb2.ConfirmResponse()

    async def close(self) -> None:
        await asyncio.to_thread(self._readers.shutdown, cancel_futures=True)

    def _read(self, blocks: list[int]) -> bytes:
        pool = self._memory.pool
        return frames.wrap(pool.bytes_of(pool.to_host(pool.gather(blocks))))

    async def _find(self, wanted: kv_pb2.KvRange, context: _Context) -> Allocation:
        allocation = self._memory.allocations.get(wanted.attempt)
        secret = allocation.secret if allocation else b""
        if not (allocation and secret and hmac.compare_digest(secret, wanted.secret)):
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
        if wanted.end > allocation.table.tokens:
            await context.abort(
                grpc.StatusCode.OUT_OF_RANGE,
                f"end is {wanted.end}, and {allocation.table.tokens} tokens are computed",
            )
        return allocation
