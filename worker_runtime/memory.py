"""The KV of every sequence on a worker: on the device, on the host, or on its way in."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton.worker import Sequence
from worker_runtime.backend import KvPool
from worker_runtime.blocks import BlockManager, BlockTable

# A swap passes through device memory, so it goes in pieces of at most this size.
_SWAP_PIECE_BYTES = 64 * 2**20

_versions = itertools.count(1)


class Parcel(NamedTuple):
    """A private copy of the blocks that hold the tokens from `start` to `end`."""

    start: int
    end: int
    data: Any


@dataclass(frozen=True, slots=True)
class Resident:
    """A sequence's stay on the device. Its blocks are its own for as long as it is listed."""

    table: BlockTable
    secret: bytes = field(repr=False)
    version: int = field(default_factory=lambda: next(_versions))


def pieces(start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + step, end)) for first in range(start, end, step))


class KvMemory:
    """Changed only on the model's thread. The KV service reads `residents` meanwhile."""

    def __init__(self, pool: KvPool, block_tokens: int) -> None:
        self.pool = pool
        self.manager = BlockManager(pool.blocks, block_tokens)
        self.residents: dict[int, Resident] = {}
        self._swapped: dict[int, list[Parcel]] = {}

    def piece_tokens(self, piece_bytes: int) -> int:
        """The tokens in as many whole blocks as fit, and at least in one."""
        return max(1, piece_bytes // self.pool.block_bytes) * self.manager.block_tokens

    def blocks_between(self, table: BlockTable, start: int, end: int) -> list[int]:
        first, last = start // self.manager.block_tokens, self.manager.blocks_for(end)
        return table.blocks[first:last].tolist()

    def place(self, sequence: Sequence) -> None:
        # The last token must be computed for its logits, so no cache may supply it.
        usable = (len(sequence.token_ids) - 1) // self.manager.block_tokens
        table = self.manager.open(sequence.place.block_hashes[:usable])
        self.residents[sequence.attempt] = Resident(table, sequence.place.kv_secret)

    def release(self, attempt: int) -> None:
        self._swapped.pop(attempt, None)
        # Unlisted before its blocks are freed, so that a reader's later check cannot miss a reuse.
        if resident := self.residents.pop(attempt, None):
            self.manager.close(resident.table)

    def land(self, attempt: int, parcel: Parcel) -> int:
        """Writes the parcel where it is lacking, and returns how many tokens that was."""
        table = self.residents[attempt].table
        landing = self.manager.landing_blocks(table, parcel.start, parcel.end)
        spans = pieces(parcel.start, parcel.end, self.manager.block_tokens)
        tokens = sum(b - a for (a, b), to in zip(spans, landing, strict=True) if to is not None)
        if tokens:
            self.pool.scatter(parcel.data, landing)
        self.manager.mark_written(table, parcel.end)
        return tokens

    def swap_out(self, attempt: int) -> int:
        """Shared blocks are copied too, since they may be evicted before the sequence is back."""
        table = self.residents[attempt].table
        parcels = []
        for start, end in pieces(0, table.tokens, self.piece_tokens(_SWAP_PIECE_BYTES)):
            on_device = self.pool.gather(self.blocks_between(table, start, end))
            parcels.append(Parcel(start, end, self.pool.to_host(on_device)))
        self.release(attempt)
        self._swapped[attempt] = parcels
        return table.tokens

    def swap_in(self, sequence: Sequence) -> int:
        self.place(sequence)
        parcels = self._swapped.pop(sequence.attempt)
        return sum(self.land(sequence.attempt, parcel) for parcel in parcels)
