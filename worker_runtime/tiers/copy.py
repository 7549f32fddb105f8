"""One copy of cached blocks: pieces are read ahead, and written in order."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from baton.v1 import worker_pb2 as pb
from baton.worker import BlockCopy, SequenceError
from worker_runtime.tiers.destinations import Destination
from worker_runtime.tiers.routes import Routes

_PIECES_AT_ONCE = 3  # while one is written, one is on the link and the next is queued behind it


class Source(NamedTuple):
    # A buffer of some leading blocks from a first to an end, each of which the source still had
    # after it was read. It is empty if the first is gone.
    read: Callable[[int, int], Awaitable[Any]]
    piece_blocks: int


class PipelinedCopy(BlockCopy):
    def __init__(
        self, order: pb.CopyBlocks, source: Source, destination: Destination, routes: Routes
    ) -> None:
        self._order = order
        self._source = source
        self._destination = destination
        self._routes = routes
        self._result = pb.BlocksCopied()

    async def run(self) -> pb.BlocksCopied:
        result, started_s = self._result, None
        try:
            async with self._routes.turn(self._order):
                started_s = time.monotonic()
                await self._copy(_pieces(self._destination.lacking(), self._source.piece_blocks))
        except SequenceError as error:
            result.error = str(error)
        if started_s is not None:
            result.duration_ms = (time.monotonic() - started_s) * 1000
        result.blocks = self._destination.finish()
        return result

    def abandon(self) -> None:
        self._destination.abandon()

    async def _copy(self, pieces: Iterator[range]) -> None:
        ahead: deque[tuple[range, asyncio.Task[list[Any]]]] = deque()
        try:
            while True:
                for piece in islice(pieces, _PIECES_AT_ONCE - len(ahead)):
                    ahead.append((piece, asyncio.create_task(self._read(piece))))
                if not ahead or not await self._write(*ahead.popleft()):
                    return
        finally:
            for _, read in ahead:
                read.cancel()
            await asyncio.gather(*(read for _, read in ahead), return_exceptions=True)

    async def _read(self, piece: range) -> list[Any]:
        buffers, first = [], piece.start
        while first < piece.stop and len(buffer := await self._source.read(first, piece.stop)):
            buffers.append(buffer)
            first += len(buffer)
        return buffers

    async def _write(self, piece: range, read: "asyncio.Task[list[Any]]") -> bool:
        """Says whether all of the piece arrived."""
        first = piece.start
        for buffer in await read:
            written = await self._destination.write(first, buffer)
            self._result.copied_blocks += written
            first += written
            if written < len(buffer):
                break
        return first == piece.stop


def _pieces(blocks: Iterable[int], most: int) -> Iterator[range]:
    """Runs of neighbours."""
    start = end = 0
    for block in blocks:
        if block != end or end - start == most:
            if start < end:
                yield range(start, end)
            start = block
        end = block + 1
    if start < end:
        yield range(start, end)
