"""Moves KV between the device and host memory, beside the steps."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from baton.worker import Commit, Sequence
from worker_runtime.memory import KvMemory, pieces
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
        memory, attempt, tokens = self._memory, sequence.attempt, sequence.computed
        table = memory.allocations[attempt].table
        for start, end in pieces(0, tokens, memory.piece_tokens(_PIECE_BYTES)):
            buffer = await self._run(memory.pool.gather, memory.blocks_between(table, start, end))
            await memory.host.add_to_swap(attempt, buffer, lambda: attempt in memory.allocations)
        commit(partial(memory.free_blocks, attempt))
        return tokens

    async def swap_in(self, sequence: Sequence, commit: Commit) -> int:
        """Blocks that are still cached are not copied."""
        memory, attempt = self._memory, sequence.attempt
        slots, blocks_for = memory.host.swapped_slots(attempt), memory.manager.blocks_for
        await commit(partial(memory.place, sequence))
        table = memory.allocations[attempt].table
        spans = pieces(0, sequence.computed, memory.piece_tokens(_PIECE_BYTES))
        copied: list[int] = []
        await self._staging.move(
            [span for span in spans if memory.missing_ranges(table, *span)],
            lambda a, b: self._run(memory.host.pool.read, slots[blocks_for(a) : blocks_for(b)]),
            lambda buffer: commit(lambda: copied.append(memory.write(attempt, buffer))),
        )
        commit(partial(memory.host.end_swap, attempt))
        await commit(lambda: memory.manager.count_computed(table))
        return sum(copied)

    async def close(self) -> None:
        await asyncio.to_thread(self._copier.shutdown, cancel_futures=True)

    async def _run(self, copy: Callable[[Any], Any], argument: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._copier, copy, argument)
