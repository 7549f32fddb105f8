"""Turns slices into the flat arrays that a forward pass reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from worker_runtime.backend import Slice

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """A *row* is one new token. A *slot* is a token's place in the pool."""

    block_tokens: int
    tables: Ints  # the slices' block tables, end to end
    # For each row:
    token_ids: Ints  # `~fed_from` where the token is not known yet
    positions: Ints
    slots: Ints
    table_starts: Ints
    # For each slice:
    first_rows: Ints
    counts: Ints
    # For each slice that samples:
    sampled_rows: Ints

    @classmethod
    def of(cls, slices: Sequence[Slice], block_tokens: int) -> "Batch":
        counts = np.array([len(s.token_ids) for s in slices])
        starts = np.array([s.start for s in slices])
        blocks = -(-(starts + counts) // block_tokens)
        used = (s.blocks[:n] for s, n in zip(slices, blocks.tolist(), strict=True))
        # With a count, this raises if a table is too short, where a kernel would read past it.
        tables = np.fromiter(chain.from_iterable(used), np.int64, blocks.sum())
        owners, offsets = spread(counts)
        positions = starts[owners] + offsets
        table_starts = (blocks.cumsum() - blocks)[owners]
        ends = counts.cumsum()
        token_ids = (s.token_ids if s.fed_from is None else [~s.fed_from] for s in slices)
        return cls(
            block_tokens=block_tokens,
            tables=tables,
            token_ids=np.fromiter(chain.from_iterable(token_ids), np.int64),
            positions=positions,
            slots=find_slots(tables, table_starts, positions, block_tokens),
            table_starts=table_starts,
            first_rows=ends - counts,
            counts=counts,
            sampled_rows=ends[[s.sampling is not None for s in slices]] - 1,
        )

    def feed(self, token_ids: Tensor, previous: Tensor) -> None:
        """Fills in the device's copy of `token_ids` from the tokens that the last step sampled."""
        last = ~int(self.token_ids.min())
        if last >= len(previous):  # on a GPU, a bad index would end the whole process
            raise IndexError(f"fed from token {last} of a step that sampled {len(previous)}")
        if last >= 0:
            fed = previous.index_select(0, (~token_ids).clamp_(min=0))
            token_ids.copy_(fed.where(token_ids < 0, token_ids))


def find_slots(tables: Ints, table_starts: Ints, positions: Ints, block_tokens: int) -> Ints:
    index, offsets = np.divmod(positions, block_tokens)
    slots: Ints = tables[table_starts + index] * block_tokens + offsets
    return slots


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Each item's owner, and its index there: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def passes(slices: Sequence[Slice], limit_tokens: int) -> Iterator[list[Slice]]:
    """Cuts a step into forward passes, so that even an unchunked prompt needs bounded memory."""
    current: list[Slice] = []
    room = limit_tokens
    for piece in slices:
        while len(piece.token_ids) > room:
            if room:
                current.append(piece._replace(token_ids=piece.token_ids[:room], sampling=None))
                piece = piece._replace(token_ids=piece.token_ids[room:], start=piece.start + room)
            yield current
            current, room = [], limit_tokens
        current.append(piece)
        room -= len(piece.token_ids)
    if current:
        yield current
