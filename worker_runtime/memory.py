"""The KV of every sequence on a worker: on the device, on the host, or on its way in."""

import itertools
import threading
from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton.worker import Sequence
from worker_runtime.backend import KvPool
from worker_runtime.blocks import BlockManager, BlockTable, SharedBlock
from worker_runtime.host.pool import HostPool
from worker_runtime.host.sizing import HostBudget
from worker_runtime.host.store import HostStore

_NO_HOST_MEMORY = HostBudget()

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
    """Changed only on the model's thread, but for `fill`. Copies and the KV service read it."""

    def __init__(self, pool: KvPool, block_tokens: int, host: HostBudget = _NO_HOST_MEMORY) -> None:
        self.pool = pool
        self.manager = BlockManager(pool.blocks, block_tokens)
        self.host = HostStore(HostPool(pool, host.slots), host.max_cached)
        self.allocations: dict[int, Allocation] = {}
        self._filling = threading.Lock()  # while it is held, no block is let go or copied to

    def piece_blocks(self, piece_bytes: int) -> int:
        return max(1, piece_bytes // self.pool.block_bytes)

    def piece_tokens(self, piece_bytes: int) -> int:
        """The tokens in as many whole blocks as fit, and at least in one."""
        return self.piece_blocks(piece_bytes) * self.manager.block_tokens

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

    def release(self, sequence: Sequence) -> None:
        answer = sequence.answer_hashes(self.manager.block_tokens)
        hashes = [*sequence.place.block_hashes, *answer] if answer else ()
        self.free_blocks(sequence.attempt, hashes)
        self.host.end_swap(sequence.attempt)

    def free_blocks(self, attempt: int, hashes: abc.Sequence[int] = ()) -> None:
        """`hashes` name its blocks from the first on. Those of its own must be fully written."""
        # Unlisted before its blocks are freed, so that a reader's later check cannot miss a reuse.
        if allocation := self.allocations.pop(attempt, None):
            with self._filling:
                self.manager.name_blocks(allocation.table, hashes[len(allocation.table.shared) :])
                self.manager.close(allocation.table)

    def fill(self, entries: abc.Sequence[SharedBlock], data: Any) -> int:
        """Writes a buffer to its blocks, up to one that has been let go. Returns how many.

        From any thread, so that a load costs the model's nothing and waits for no step.
        """
        size, data = self.manager.block_tokens, self.pool.to_device(data)
        with self._filling:
            held = list(itertools.takewhile(lambda e: e.holders or e.filled == size, entries))
            targets = [entry.block if entry.filled < size else None for entry in held]
            if targets.count(None) < len(targets):
                self.pool.scatter(data[: len(held)], targets)
            for entry in held:
                entry.filled = size
        return len(held)

    def write(self, attempt: int, buffer: KvBuffer) -> int:
        """Writes the buffer where it is lacking, and returns how many tokens that was."""
        with self._filling:
            return self._write(self.allocations[attempt].table, buffer)

    def write_to_cache(self, hashes: list[int], data: Any) -> None:
        """Keeps as many of a buffer's leading blocks as there is room for."""
        hashes = hashes[: self.manager.fitting(hashes)]
        buffer = KvBuffer(0, len(hashes) * self.manager.block_tokens, data[: len(hashes)])
        with self._filling:
            table = self.manager.open(hashes)
            try:
                self._write(table, buffer)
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
