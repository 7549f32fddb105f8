"""The CopyBlocks of one epoch. Each is reported as it ends, even in the middle of a step."""

import asyncio
import concurrent.futures
from collections.abc import Sequence
from functools import partial

from baton.v1 import worker_pb2 as pb
from baton.worker.connection import Send
from baton.worker.engine import Engine
from baton.worker.loop.copies import WriteBarrier
from baton.worker.loop.errors import describe_error, require_device
from baton.worker.loop.thread import ModelThread
from baton.worker.tiers import BlockCopy

MAX_COPIES = 1024


class BlockCopies:
    """Lives on the model's thread."""

    def __init__(
        self, engine: Engine, thread: ModelThread, loop: asyncio.AbstractEventLoop, send: Send
    ) -> None:
        self._engine = engine
        self._thread = thread
        self._loop = loop
        self._send = send
        # With its task, unless it still waits at the barrier.
        self._copies: dict[BlockCopy, concurrent.futures.Future[None] | None] = {}

    def start(self, order: pb.CopyBlocks, barrier: WriteBarrier) -> None:
        tiers = self._engine.cache_tiers
        if tiers is None:
            self._fail(order.id, "this worker cannot copy cached blocks")
        elif len(self._copies) >= MAX_COPIES:
            self._fail(order.id, f"{MAX_COPIES} copies are already under way")
        else:
            try:
                copy = tiers.copy(order)
            except Exception as error:
                self._fail(order.id, describe_error(error))
                return
            self._copies[copy] = None
            if order.to == pb.TIER_DEVICE:
                barrier.admit(partial(self._launch, order.id, copy))
            else:
                self._launch(order.id, copy)

    def drop(self, block_hashes: Sequence[int]) -> None:
        if self._engine.cache_tiers:
            self._engine.cache_tiers.drop(block_hashes)

    def close(self) -> None:
        while self._copies:
            copy, task = self._copies.popitem()
            copy.abandon()
            if task:
                task.cancel()

    def _launch(self, copy_id: int, copy: BlockCopy) -> None:
        if copy in self._copies:
            task = asyncio.run_coroutine_threadsafe(self._run(copy_id, copy), self._loop)
            self._copies[copy] = task

    async def _run(self, copy_id: int, copy: BlockCopy) -> None:
        try:
            result = await copy.run()
        except Exception as error:
            self._thread.post(partial(self._abandon, copy_id, copy, describe_error(error)))
        else:
            result.id = copy_id
            self._thread.post(partial(self._copies.pop, copy, None))
            self._send(pb.Report(copies=[result]))

    def _abandon(self, copy_id: int, copy: BlockCopy, error: str) -> None:
        if copy in self._copies:
            del self._copies[copy]
            copy.abandon()
            require_device(self._engine)
            self._fail(copy_id, error)

    def _fail(self, copy_id: int, error: str) -> None:
        self._send(pb.Report(copies=[pb.BlocksCopied(id=copy_id, error=error)]))
