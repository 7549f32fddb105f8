"""Plays the worker that KV is pulled from. It serves bytes that the worker under test computed."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import grpc

from baton.v1 import kv_pb2
from baton.v1 import worker_pb2 as pb
from baton.v1.kv_pb2_grpc import KvServiceServicer

_Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(eq=False)
class Offer:
    """The KV of one attempt or share, and what has been asked of it."""

    whole: kv_pb2.KvRange
    block_tokens: int
    blocks: list[bytes]
    lost_after_blocks: int | None = None  # then the rest is gone, and a Read ends with `loss`
    loss: grpc.StatusCode = grpc.StatusCode.NOT_FOUND
    flowing: asyncio.Event = field(default_factory=asyncio.Event)  # a Read waits for it
    reads: list[kv_pb2.KvRange] = field(default_factory=list)


def whole_range(model: pb.ModelInfo, attempt: int, secret: bytes, end: int) -> kv_pb2.KvRange:
    block_bytes = model.kv_bytes_per_token * model.block_tokens
    return kv_pb2.KvRange(
        attempt=attempt, secret=secret, end=end, weights=model.weights, block_bytes=block_bytes
    )


class KvSource(KvServiceServicer):
    def __init__(self) -> None:
        self.offer: Offer | None = None

    async def Read(
        self, request: kv_pb2.ReadRequest, context: _Context
    ) -> AsyncIterator[kv_pb2.ReadResponse]:
        wanted = request.range
        offer = await self._find(wanted, context)
        offer.reads.append(wanted)
        await offer.flowing.wait()
        for index in range(
            wanted.start // offer.block_tokens, -(-wanted.end // offer.block_tokens)
        ):
            if offer.lost_after_blocks is not None and index >= offer.lost_after_blocks:
                if offer.loss is grpc.StatusCode.OK:
                    return
                await context.abort(offer.loss, "the source has lost the KV")
            yield kv_pb2.ReadResponse(data=offer.blocks[index])

    async def Locate(
        self, request: kv_pb2.LocateRequest, context: _Context
    ) -> kv_pb2.LocateResponse:
        """It names no pool, which sends the caller to Read."""
        wanted = request.range
        size = (await self._find(wanted, context)).block_tokens
        return kv_pb2.LocateResponse(blocks=range(wanted.start // size, -(-wanted.end // size)))

    async def Confirm(
        self, request: kv_pb2.ConfirmRequest, context: _Context
    ) -> kv_pb2.ConfirmResponse:
        await self._find(request.range, context)
        return kv_pb2.ConfirmResponse()

    async def _find(self, wanted: kv_pb2.KvRange, context: _Context) -> Offer:
        offer = self.offer
        if not offer or (wanted.attempt, wanted.secret) != (
            offer.whole.attempt,
            offer.whole.secret,
        ):
            words = "the range must carry the order's source_attempt and source_secret"
            if wanted.cached:
                words = "the range must carry the order's id and source_secret"
            await context.abort(grpc.StatusCode.NOT_FOUND, words)
        whole = offer.whole
        if whole.cached and not wanted.cached:
            words = "the range of a CopyBlocks must set `cached`"
            await context.abort(grpc.StatusCode.NOT_FOUND, words)
        if (wanted.weights, wanted.block_bytes) != (whole.weights, whole.block_bytes):
            words = f"the range must carry Hello's weights, and block_bytes {whole.block_bytes}"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, words)
        if wanted.start % offer.block_tokens or wanted.end > whole.end:
            words = f"the range must start at a block's start, and end by token {whole.end}"
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, words)
        return offer
