"""Moves KV between the device and host memory, beside the steps."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from baton.worker import Commit, Sequence
from worker_runtime.memory import KvBuffer, KvMemory, pieces
from worker_runtime.transfer.staging import Staging

# A swap passes through device memory, so it goes in pieces of at most this size.
_PIECE_BYTES = 32 * 2**20


class Swapper:
    def __init__(self, memory: KvMemory) -> None:
        self._memory = memory
        self._staging = Staging(memory)  # its own, so that a hung source holds up no swap
        self._copier = ThreadPoolExecutor(1, "kv-swap")

    async def swap_out(self, sequence: Sequence, commit: Commit) -> int:
        """Shared blocks are copied too, since they may be evicted before the sequence is back."""
        memory, tokens = self._memory, sequence.computed
        table = memory.allocations[sequence.attempt].table
        buffers = []
        for start, end in pieces(0, tokens, memory.piece_tokens(_PIECE_BYTES)):
            copy = await self._run(self._to_host, memory.blocks_between(table, start, end))
            buffers.append(KvBuffer(start, end, copy))
        commit(partial(memory.finish_swap_out, sequence.attempt, buffers))
        return tokens

    async def swap_in(self, sequence: Sequence, commit: Commit) -> int:
        """Blocks that are still cached are not copied."""
        memory, attempt = self._memory, sequence.attempt
        buffers = {buffer.start: buffer for buffer in memory.swapped[attempt]}
        await commit(partial(memory.begin_swap_in, sequence))
        table = memory.allocations[attempt].table
        wanted = [
            (p.start, p.end)
            for p in buffers.values()
            if memory.missing_ranges(table, p.start, p.end)
        ]
        copied: list[int] = []
        await self._staging.move(
            wanted,
            lambda start, _: self._run(memory.pool.to_device, buffers[start].data),
            lambda buffer: commit(lambda: copied.append(memory.write(attempt, buffer))),
        )
        await commit(lambda: memory.manager.count_computed(table))
        return sum(copied)

    async def close(self) -> None:
        await asyncio.to_thread(self._copier.shutdown, cancel_futures=True)

    def _to_host(self, blocks: list[int]) -> Any:
        return self._memory.pool.to_host(self._memory.pool.gather(blocks))

    async def _run(self, copy: Callable[[Any], Any], argument: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._copier, copy, argument)
