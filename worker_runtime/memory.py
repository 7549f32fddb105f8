"""The KV of every sequence on a worker: on the device, on the host, or on its way in."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton.worker import Sequence
from worker_runtime.backend import KvPool
from worker_runtime.blocks import BlockManager, BlockTable

_versions = itertools.count(1)


class KvBuffer(NamedTuple):
    """A private copy of the blocks that hold the tokens from `start` to `end`."""

    start: int
    end: int
    data: Any


@dataclass(frozen=True, slots=True)
class Allocation:
    """A sequence's stay on the device. Its blocks are its own for as long as it is listed."""

    table: BlockTable
    secret: bytes = field(repr=False)
    version: int = field(default_factory=lambda: next(_versions))


def pieces(start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + step, end)) for first in range(start, end, step))


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for start, end in spans:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    return runs


class KvMemory:
    """Changed only on the model's thread. Copies and the KV service read it meanwhile."""

    def __init__(self, pool: KvPool, block_tokens: int) -> None:
        self.pool = pool
        self.manager = BlockManager(pool.blocks, block_tokens)
        self.allocations: dict[int, Allocation] = {}
        self.swapped: dict[int, list[KvBuffer]] = {}

    def piece_tokens(self, piece_bytes: int) -> int:
        """The tokens in as many whole blocks as fit, and at least in one."""
        return max(1, piece_bytes // self.pool.block_bytes) * self.manager.block_tokens

    def blocks_between(self, table: BlockTable, start: int, end: int) -> list[int]:
        first, last = start // self.manager.block_tokens, self.manager.blocks_for(end)
        return table.blocks[first:last].tolist()

    def missing_ranges(self, table: BlockTable, start: int, end: int) -> list[tuple[int, int]]:
        """The runs of blocks from `start` to `end`, as tokens, that a copy would have to bring."""
        size = self.manager.block_tokens
        missing = (
            (first, last)
            for first, last in pieces(start, end, size)
            if self.manager.filled(table, first // size) < last - first
        )
        return _joined(missing)

    def uncached_ranges(self, hashes: list[int], start: int) -> list[tuple[int, int]]:
        """The same for blocks that no sequence here has yet, the first of which is at `start`."""
        size = self.manager.block_tokens
        spans = pieces(start, start + len(hashes) * size, size)
        return _joined(s for s, h in zip(spans, hashes, strict=True) if not self.manager.has(h))

    def place(self, sequence: Sequence) -> None:
        # The last token must be computed for its logits, so no cache may supply it.
        usable = (len(sequence.token_ids) - 1) // self.manager.block_tokens
        table = self.manager.open(sequence.place.block_hashes[:usable])
        self.allocations[sequence.attempt] = Allocation(table, sequence.place.kv_secret)

    def release(self, attempt: int) -> None:
        self.swapped.pop(attempt, None)
        # Unlisted before its blocks are freed, so that a reader's later check cannot miss a reuse.
        if allocation := self.allocations.pop(attempt, None):
            self.manager.close(allocation.table)

    def finish_swap_out(self, attempt: int, buffers: list[KvBuffer]) -> None:
        """Trades the sequence's blocks for their copies on the host."""
        self.release(attempt)
        self.swapped[attempt] = buffers

    def begin_swap_in(self, sequence: Sequence) -> None:
        """Gives it blocks again. The caller writes the buffers."""
        self.place(sequence)
        del self.swapped[sequence.attempt]

    def write(self, attempt: int, buffer: KvBuffer) -> int:
        """Writes the buffer where it is lacking, and returns how many tokens that was."""
        return self._write(self.allocations[attempt].table, buffer)

    def write_to_cache(self, hashes: list[int], data: Any) -> None:
        """Keeps as many of a buffer's leading blocks as there is room for."""
        hashes = hashes[: self.manager.fitting(hashes)]
        table = self.manager.open(hashes)
        try:
            self._write(
                table, KvBuffer(0, len(hashes) * self.manager.block_tokens, data[: len(hashes)])
            )
        finally:
            self.manager.close(table)

    def _write(self, table: BlockTable, buffer: KvBuffer) -> int:
        end = self.manager.safe_end(table, buffer.end)
        targets = self.manager.target_blocks(table, buffer.start, end)
        spans = pieces(buffer.start, end, self.manager.block_tokens)
        tokens = sum(b - a for (a, b), to in zip(spans, targets, strict=True) if to is not None)
        if tokens:
            self.pool.scatter(buffer.data[: len(targets)], targets)
        self.manager.mark_written(table, end)
        return tokens
