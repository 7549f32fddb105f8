"""Divides a batch's attention among the GPU's programs, and packs it all for one copy."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from worker_runtime.models.batch import Batch, Ints, spread

Array = TypeVar("Array")

_PART_TOKENS = 64  # a part is a multiple of the kernels' tile of keys
_ALIGNMENT = 4  # in int32s. Triton would compile again for a pointer off a 16-byte boundary.


class Plan(NamedTuple, Generic[Array]):
    """What the kernels read. `kernels.attention` describes parts and tiles."""

    token_ids: Array
    positions: Array
    slots: Array
    table_starts: Array
    sampled_rows: Array
    parts: Array
    part_bounds: Array
    tiles: Array
    tables: Array  # last, since it alone varies in size between the replays of a graph


def make_plan(batch: Batch, group: int, tile_queries: int, spare_parts: int) -> Plan[Ints]:
    decodes = int((batch.counts == 1).cumprod().sum())
    parts, part_bounds = _split_contexts(batch.positions[:decodes] + 1, spare_parts)
    return Plan(
        token_ids=batch.token_ids,
        positions=batch.positions,
        slots=batch.slots,
        table_starts=batch.table_starts,
        sampled_rows=batch.sampled_rows,
        parts=parts,
        part_bounds=part_bounds,
        tiles=_tile_chunks(batch, decodes, group, tile_queries),
        tables=batch.tables,
    )


def pad_plan(plan: Plan[Ints], rows: int, spare_parts: int) -> Plan[Ints]:
    """A plan of decodes in the shape of a graph. The added rows read and write no KV."""

    def padded(values: Ints, length: int, filler: int = 0) -> Ints:
        out = np.full((length, *values.shape[1:]), filler)
        out[: len(values)] = values
        return out

    return plan._replace(
        token_ids=padded(plan.token_ids, rows),
        positions=padded(plan.positions, rows),
        slots=padded(plan.slots, rows, -1),
        table_starts=padded(plan.table_starts, rows),
        sampled_rows=plan.sampled_rows[:0],
        parts=padded(plan.parts, rows + spare_parts),
        part_bounds=padded(plan.part_bounds, rows + 1, len(plan.parts)),
    )


def pack(plan: Plan[Ints], pinned: bool) -> Tensor:
    offsets = _offsets(plan)
    packed = torch.empty(offsets[-1], dtype=torch.int32, pin_memory=pinned)
    target = packed.numpy()
    for values, offset in zip(plan, offsets, strict=False):
        target[offset : offset + values.size] = values.ravel()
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


def _split_contexts(lengths: Ints, spare_parts: int) -> tuple[Ints, Ints]:
    """At most one part a row and `spare_parts` more, all cut to one span.

    So a lone sequence fills the GPU, and a long one does not hold up a batch of short ones.
    """
    span = max(1, -(-int(lengths.sum()) // (spare_parts * _PART_TOKENS))) * _PART_TOKENS
    counts = -(-lengths // span)
    rows, index = spread(counts)
    parts = np.stack([rows, index * span, np.minimum((index + 1) * span, lengths[rows])], axis=1)
    return parts, np.concatenate([[0], counts.cumsum()])


def _tile_chunks(batch: Batch, decodes: int, group: int, tile_queries: int) -> Ints:
    counts, first_rows = batch.counts[decodes:], batch.first_rows[decodes:]
    chunks, index = spread(-(-counts * group // tile_queries))
    tiles = np.stack([first_rows[chunks], counts[chunks], index * tile_queries], axis=1)
    # Those with the most keys start first, so that the GPU does not end on a few long ones.
    keys = batch.positions[first_rows[chunks]] + index * tile_queries // group
    return tiles[np.argsort(-keys)]
