"""Divides a batch's attention among the GPU's programs, and packs it all for one copy."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from worker_runtime.models.batch import Batch, Ints, spread

Array = TypeVar("Array")

_PART_TOKENS = 64  # a part is a multiple of this many keys
_LEAST_CHUNK_PART_TOKENS = 512  # with fewer, its partial result costs more than its keys
_GRAPH_CHUNKS = 8  # so many always fit a mixed graph
_ALIGNMENT = 4  # in int32s. Triton would compile again for a pointer off a 16-byte boundary.


class Plan(NamedTuple, Generic[Array]):
    """What the kernels read. `kernels.attention` describes parts and merges."""

    token_ids: Array
    positions: Array
    slots: Array
    sampled_rows: Array
    decode_parts: Array
    decode_merges: Array
    chunk_parts: Array
    chunk_merges: Array
    tables: Array  # last, since it alone varies in size between the replays of a graph


class Run(NamedTuple):
    """Rows of one chunk, for which the kernel leaves out the keys before `begin`."""

    first_row: int
    rows: int
    begin: int = 0


class Geometry(NamedTuple):
    group: int  # query heads for each KV head
    tile_queries: int  # of a chunk
    # Contexts are split into at most this many more parts than there are tiles.
    spare_decode_parts: int
    spare_chunk_parts: int


def make_plan(
    batch: Batch, chunks: Sequence[Run], geometry: Geometry, window: int | None = None
) -> Plan[Ints]:
    """With a `window`, a tile leaves out the keys that lie before all of its queries' windows."""
    group, tile_queries, spare_decode_parts, spare_chunk_parts = geometry
    rows = batch.first_rows[batch.counts == 1]
    zeros = np.zeros_like(rows)
    decodes = _tiles(batch, np.stack([rows, zeros + 1, zeros], axis=1), group, group, window)
    tiles = _tiles(batch, np.array(chunks, np.int64).reshape(-1, 3), group, tile_queries, window)
    return Plan(
        batch.token_ids,
        batch.positions,
        batch.slots,
        batch.sampled_rows,
        *_split(*decodes, spare_decode_parts, _PART_TOKENS),
        *_split(*tiles, spare_chunk_parts, _LEAST_CHUNK_PART_TOKENS),
        batch.tables,
    )


def graph_room(rows: int, decodes: int, mixed: bool, geometry: Geometry) -> Plan[int]:
    """The lengths in the plan of a graph for that many rows, of which so many may be decodes."""
    group, tile_queries, spare_decode_parts, spare_chunk_parts = geometry
    tiles = rows * group // tile_queries + _GRAPH_CHUNKS
    return Plan(
        token_ids=rows,
        positions=rows,
        slots=rows,
        sampled_rows=rows,
        decode_parts=decodes + spare_decode_parts,
        decode_merges=min(decodes, spare_decode_parts),
        chunk_parts=tiles + spare_chunk_parts if mixed else 0,
        chunk_merges=min(tiles, spare_chunk_parts) if mixed else 0,
        tables=0,
    )


def fits(plan: Plan[Ints], room: Plan[int]) -> bool:
    return all(len(values) <= length for values, length in zip(plan[:-1], room, strict=False))


def pad_plan(plan: Plan[Ints], room: Plan[int]) -> Plan[Ints]:
    """A plan in the shape of a graph. The added rows read and write no KV, and give garbage."""

    def padded(values: Ints, length: int) -> Ints:
        out = np.full((length, *values.shape[1:]), -1 if values is plan.slots else 0)
        out[: len(values)] = values
        return out

    return Plan._make([*map(padded, plan[:-1], room), plan.tables])


def pack(plan: Plan[Ints]) -> NDArray[np.int32]:
    offsets = _offsets(plan)
    packed = np.empty(offsets[-1], np.int32)
    for values, offset in zip(plan, offsets, strict=False):
        packed[offset : offset + values.size] = values.ravel()
    return packed


def unpack(packed: Tensor, like: Plan[Ints]) -> Plan[Tensor]:
    """Views of what `pack` made of a plan with these shapes. `tables` takes all that is left."""
    *offsets, tables_offset, _ = _offsets(like)
    views = [
        packed[offset : offset + values.size].view(values.shape)
        for values, offset in zip(like, offsets, strict=False)
    ]
    return Plan._make([*views, packed[tables_offset:]])


def _offsets(plan: Plan[Ints]) -> list[int]:
    offsets = [0]
    for values in plan:
        offsets.append(offsets[-1] + values.size + -values.size % _ALIGNMENT)
    return offsets


def _tiles(
    batch: Batch, runs: Ints, group: int, tile_queries: int, window: int | None
) -> tuple[Ints, Ints]:
    """Each tile as one whole part, and how many of its keys its first query sees."""
    owners, index = spread(-(-runs[:, 1] * group // tile_queries))
    first_rows, counts, begins = runs[owners].T
    offsets, starts = index * tile_queries, batch.positions[first_rows]
    ends = starts + np.minimum(counts, (offsets + tile_queries - 1) // group + 1)
    first_positions = starts + offsets // group
    if window:
        begins = np.maximum(begins, first_positions + 1 - window)
    table_starts, partials = batch.table_starts[first_rows], np.full_like(index, -1)
    columns = [first_rows, counts, offsets, starts, begins, ends, table_starts, partials]
    return np.stack(columns, axis=1), first_positions + 1 - begins


def _split(tiles: Ints, seen: Ints, spare_parts: int, least_keys: int) -> tuple[Ints, Ints]:
    """Parts and merges, such that no part is much longer than its share of all the keys.

    So a lone sequence fills the GPU, and a long one does not hold up a batch of short ones.
    """
    longest = np.maximum(least_keys, _whole_parts(seen.sum(), spare_parts))
    counts = -(-seen // longest)
    owners, index = spread(counts)
    parts, span = tiles[owners], _whole_parts(seen, counts)[owners]
    parts[:, 4] += index * span
    parts[:, 5] = np.where(index + 1 < counts[owners], parts[:, 4] + span, parts[:, 5])
    split = counts > 1
    partials = counts[split].cumsum()
    parts[split[owners], 7] = np.arange(counts[split].sum())
    merges = np.column_stack([tiles[split, :3], partials - counts[split], partials])
    # Those with the most keys start first, so that the GPU does not end on a few long ones.
    return parts[np.argsort(parts[:, 4] - parts[:, 5], kind="stable")], merges


def _whole_parts(keys: Ints, count: Ints | int) -> Ints:
    """The keys that each of `count` parts takes."""
    return -(-keys // (count * _PART_TOKENS)) * _PART_TOKENS
