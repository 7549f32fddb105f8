"""Who holds which KV block, and the prefix cache. It never touches the blocks' memory."""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from baton.worker import SequenceError


@dataclass(slots=True)
class SharedBlock:
    """A block that is known by its content. Once unlisted, it is never listed again."""

    digest: int
    block: int
    holders: int = 0
    filled: int = 0  # leading tokens that have been written


@dataclass(slots=True, eq=False)
class BlockTable:
    """One sequence's blocks: first the shared ones, then its own."""

    shared: list[SharedBlock]
    blocks: "array[int]"  # which numpy reads without a pass over each item
    tokens: int = 0  # leading tokens that are known to have KV


class BlockManager:
    """Each block is free, held by tables, or cached: shared, fully written and held by none."""

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self._total = blocks
        self._free = list(reversed(range(blocks)))
        self._shared: dict[int, SharedBlock] = {}
        self._cached: OrderedDict[int, SharedBlock] = OrderedDict()  # next to be evicted first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def cached_hashes(self) -> list[int]:
        return list(self._cached)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def has(self, digest: int) -> bool:
        return self.find(digest) is not None

    def find(self, digest: int) -> SharedBlock | None:
        """The block, if it is fully written. It changes no order of eviction."""
        entry = self._shared.get(digest)
        return entry if entry is not None and entry.filled == self.block_tokens else None

    def listed(self, hashes: Sequence[int]) -> list[SharedBlock]:
        """The leading blocks that are held or cached, written or not."""
        return list(filter(None, takewhile(bool, map(self._shared.get, hashes))))

    def filled(self, table: BlockTable, index: int) -> int:
        """At least how many leading tokens of one of the table's blocks are written."""
        if index < len(table.shared):
            return table.shared[index].filled
        return table.tokens - index * self.block_tokens

    def fitting(self, hashes: Sequence[int]) -> int:
        """How many of the leading hashes `open` has room for."""
        return bisect_right(list(accumulate(map(self._unheld, hashes))), self.available)

    def open(self, hashes: Sequence[int]) -> BlockTable:
        """A table that shares the block of each hash, whether or not it is written yet."""
        self._require(sum(map(self._unheld, hashes)))
        for digest in hashes:  # first, or a miss could evict a later hit
            self._cached.pop(digest, None)
        for digest in hashes:
            if digest not in self._shared:
                self._shared[digest] = SharedBlock(digest, self._take())
            self._shared[digest].holders += 1
        shared = [self._shared[digest] for digest in hashes]
        return BlockTable(shared, array("q", [entry.block for entry in shared]))

    def name_blocks(self, table: BlockTable, hashes: Sequence[int]) -> None:
        """Makes shared blocks of the table's first own ones, which must be fully written.

        Only `close` may follow. Where a hash is known, the table holds that block instead.
        """
        for digest, block in zip(hashes, table.blocks[len(table.shared) :], strict=False):
            if digest in self._shared:
                self._free.append(block)
                self._cached.pop(digest, None)
            else:
                self._shared[digest] = SharedBlock(digest, block, filled=self.block_tokens)
            self._shared[digest].holders += 1
            table.shared.append(self._shared[digest])

    def close(self, table: BlockTable) -> None:
        self._free += table.blocks[len(table.shared) :]
        # Backwards, so that tails are evicted first: a block is of no use without those before it.
        for entry in reversed(table.shared):
            entry.holders -= 1
            if entry.holders:
                continue
            if entry.filled == self.block_tokens:
                self._cached[entry.digest] = entry
            else:
                del self._shared[entry.digest]
                self._free.append(entry.block)

    def demote(self, hashes: Sequence[int]) -> None:
        """Makes those that are cached the next to be evicted, the last one first."""
        for digest in filter(self._cached.__contains__, hashes):
            self._cached.move_to_end(digest, last=False)

    def grow(self, table: BlockTable, tokens: int) -> None:
        """Makes sure that the table has blocks for `tokens`."""
        if tokens > len(table.blocks) * self.block_tokens:
            missing = self.blocks_for(tokens) - len(table.blocks)
            self._require(missing)
            table.blocks.extend([self._take() for _ in range(missing)])

    def mark_written(self, table: BlockTable, tokens: int) -> None:
        """Records that the table's first `tokens` have KV. Call it only after the write."""
        size = self.block_tokens
        if table.tokens < len(table.shared) * size:
            first = table.tokens // size
            for index, entry in enumerate(table.shared[first : self.blocks_for(tokens)], first):
                filled = min(size, tokens - index * size)
                if filled > entry.filled:  # not max(): a load may fill the block during a call
                    entry.filled = filled
        if tokens > table.tokens:
            table.tokens = tokens

    def count_computed(self, table: BlockTable) -> int:
        """Counts in the shared blocks that others have written, and returns `table.tokens`."""
        size = self.block_tokens
        index = table.tokens // size
        while index < len(table.shared) and table.shared[index].filled == size:
            index += 1
        table.tokens = max(table.tokens, index * size)
        return table.tokens

    def safe_end(self, table: BlockTable, end: int) -> int:
        """How much of a copy up to `end` may be written while a step runs.

        Not a last block that is only begun, if a step may be filling it for another holder.
        """
        index, begun = divmod(end, self.block_tokens)
        contested = index < len(table.shared) and table.shared[index].holders > 1
        return end - begun if contested and table.shared[index].filled < begun else end

    def target_blocks(self, table: BlockTable, start: int, end: int) -> list[int | None]:
        """Where a copy of the tokens from `start` to `end` goes, block by block.

        None marks a block that already has as much. A copy is of whole blocks, so its unwritten
        tail would wipe out what another sequence has put in a shared one.
        """
        self.grow(table, end)
        size = self.block_tokens
        targets: list[int | None] = []
        for index in range(start // size, self.blocks_for(end)):
            lacks = self.filled(table, index) < min(size, end - index * size)
            targets.append(table.blocks[index] if lacks else None)
        return targets

    def _unheld(self, digest: int) -> bool:
        return digest not in self._shared or digest in self._cached

    def _require(self, blocks: int) -> None:
        if blocks > self.available:
            raise SequenceError(
                f"out of KV: it needs {blocks} more blocks, and {self.available} of "
                f"{self._total} are free"
            )

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        digest, entry = self._cached.popitem(last=False)
        del self._shared[digest]
        return entry.block
