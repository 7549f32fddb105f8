"""Causal attention that reads keys and values through block tables.

`queries` and `out` are [rows, heads, head_dim]. `cache` is one layer's
[blocks, block_tokens, 2, kv_heads, head_dim], and already has the new tokens' KV. A slot past a
sequence's end is never loaded, so it may hold anything.

A run of `count` rows from `first_row` has `count * group` queries for each KV head, token by token,
so that the heads of a group share each read. A *tile* is `Tiling.queries` of them, from `offset`.
A decode is a run of one row, and differs from a chunk only in the size of its tile.

A *part* is a tile and the keys from `begin` to `end`, and is one program's work for each KV head:

    first_row, count, offset, the run's first position, begin, end, table_start, partial

If `partial` is negative, the part is its tile's only one and writes the result. Otherwise it writes
that partial result, and a *merge* joins them:

    first_row, count, offset, first partial, last partial + 1

A part or merge of zeros does nothing, which is how a graph's fixed grid is filled.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker_runtime.kernels.early import await_inputs, launched

LEAST_DOT = 16  # tl.dot takes no smaller side
_MERGED = 32  # partial results, of one query each, that a program holds at once


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Attended(NamedTuple):
    out: Tensor
    log_mass: Tensor  # [rows, heads]: log2 of the softmax's denominator, for `kernels.fold`

    @classmethod
    def like(cls, queries: Tensor) -> "Attended":
        log_mass = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        return cls(torch.empty_like(queries), log_mass)


def attend(
    queries: Tensor,
    cache: Tensor,
    tables: Tensor,
    parts: Tensor,
    merges: Tensor,
    result: Attended,
    tiling: Tiling,
    decodes: bool,
    early: bool = False,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> None:
    """Writes `result` for the rows that `parts` cover. Partials are numbered below `len(parts)`.

    The last three are as in `plain.attention.Scoring`.
    """
    _, block_tokens, _, kv_heads, head_dim = cache.shape
    scale = scale or 1 / math.sqrt(head_dim)
    group = queries.shape[1] // kv_heads
    live = group if decodes else tiling.queries  # the rest of a decode's tile is padding
    shape = {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": max(LEAST_DOT, triton.next_power_of_2(head_dim)),
        "LIVE": live,
        **launched(early),
    }
    partials = (len(parts) if len(merges) else 1, kv_heads, live)
    partial = queries.new_empty(*partials, head_dim, dtype=torch.float32)
    partial_mass = queries.new_empty(partials, dtype=torch.float32)
    _attend_part[(len(parts) * kv_heads,)](
        queries,
        cache,
        tables,
        parts,
        *result,
        partial,
        partial_mass,
        SCALE=math.log2(math.e) * scale,  # scores are powers of 2
        WINDOW=window,
        CAP=softcap / scale if softcap else None,  # it applies before the scale
        BLOCK_TOKENS=block_tokens,
        TILE_QUERIES=tiling.queries,
        TILE_KEYS=tiling.keys,
        DECODES=decodes,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **shape,
    )
    if len(merges):
        # A decode has few queries and many parts, and a chunk the reverse.
        width = 1 if decodes else LEAST_DOT
        _merge_parts[(len(merges) * kv_heads, live // width)](
            partial, partial_mass, merges, *result, WIDTH=width, DEPTH=_MERGED // width, **shape
        )


@triton.jit
def _locate(tile_ptr, kv_head, member, KV_HEADS: tl.constexpr, GROUP: tl.constexpr):
    """For members of a tile: their token in the run, their [row, head] index, and if they exist."""
    query = tl.load(tile_ptr + 2) + member
    token = query // GROUP
    row = (tl.load(tile_ptr) + token).to(tl.int64)
    return token, (row * KV_HEADS + kv_head) * GROUP + query % GROUP, token < tl.load(tile_ptr + 1)


@triton.jit
def _write(out_ptr, log_mass_ptr, index, exists, weighted, peak, mass, HEAD_DIM: tl.constexpr):
    dims = tl.arange(0, weighted.shape[1])[None, :]
    out = (weighted / mass[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + index[:, None] * HEAD_DIM + dims, out, exists[:, None] & (dims < HEAD_DIM))
    tl.store(log_mass_ptr + index, peak + tl.log2(mass), exists)


@triton.jit
def _accumulate(
    weighted,
    peak,
    mass,
    queries,
    head_ptr,
    table_ptr,
    begin,
    end,
    position,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """Folds the keys from `begin` to `end` into a running softmax.

    With no `position` for each query, the range is whole tiles that every query sees.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first in range(begin, end, TILE_KEYS):
        context = first + tl.arange(0, TILE_KEYS)
        if position is None:
            block = tl.load(table_ptr + context // BLOCK_TOKENS)
            inside = dims < HEAD_DIM
        else:
            block = tl.load(table_ptr + context // BLOCK_TOKENS, context < end, 0)
            inside = (context < end)[:, None] & (dims < HEAD_DIM)
        slot = block.to(tl.int64) * BLOCK_TOKENS + context % BLOCK_TOKENS
        key_at = head_ptr + slot[:, None] * (2 * KV_HEADS * HEAD_DIM) + dims
        keys = tl.load(key_at, inside, 0.0)
        values = tl.load(key_at + KV_HEADS * HEAD_DIM, inside, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # a tanh
        if position is not None:
            visible = context[None, :] <= tl.minimum(position, end - 1)
            if WINDOW is not None:
                visible &= context[None, :] > position - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
        )
        peak = new_peak
    return weighted, peak, mass


@triton.jit
def _attend_part(
    queries_ptr,
    cache_ptr,
    tables_ptr,
    parts_ptr,
    out_ptr,
    log_mass_ptr,
    partial_ptr,
    partial_mass_ptr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LIVE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    DECODES: tl.constexpr,
    EARLY: tl.constexpr,
):
    await_inputs(EARLY)
    part_ptr, kv_head = parts_ptr + tl.program_id(0) // KV_HEADS * 8, tl.program_id(0) % KV_HEADS
    member, dims = tl.arange(0, TILE_QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    token, index, exists = _locate(part_ptr, kv_head, member, KV_HEADS, GROUP)
    start, begin, end = tl.load(part_ptr + 3), tl.load(part_ptr + 4), tl.load(part_ptr + 5)
    table_ptr, partial = tables_ptr + tl.load(part_ptr + 6), tl.load(part_ptr + 7)
    if begin < end:
        inside = exists[:, None] & (dims < HEAD_DIM)
        queries = tl.load(queries_ptr + index[:, None] * HEAD_DIM + dims, inside, 0.0)
        head_ptr = cache_ptr + kv_head * HEAD_DIM
        weighted = tl.zeros([TILE_QUERIES, PADDED_DIM], tl.float32)
        # As if after one key of no weight, since a window may hide a whole part from a query.
        peak = tl.full([TILE_QUERIES], -1e30, tl.float32)
        mass = tl.full([TILE_QUERIES], 1.0, tl.float32)
        diagonal = begin
        # A decode waits for memory, so masks cost it less than a second loop.
        if not DECODES and WINDOW is None:
            seen_by_all = tl.minimum(end, start + tl.load(part_ptr + 2) // GROUP + 1)
            diagonal += (seen_by_all - begin) // TILE_KEYS * TILE_KEYS
            weighted, peak, mass = _accumulate(
                weighted, peak, mass, queries, head_ptr, table_ptr, begin, diagonal, None,
                SCALE, WINDOW, CAP, KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_KEYS,
            )  # fmt: skip
        position = (start + token)[:, None]
        weighted, peak, mass = _accumulate(
            weighted, peak, mass, queries, head_ptr, table_ptr, diagonal, end, position,
            SCALE, WINDOW, CAP, KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_KEYS,
        )  # fmt: skip
        if partial < 0:
            _write(out_ptr, log_mass_ptr, index, exists, weighted, peak, mass, HEAD_DIM)
        else:
            at = (partial.to(tl.int64) * KV_HEADS + kv_head) * LIVE + member
            _write(partial_ptr, partial_mass_ptr, at, exists, weighted, peak, mass, HEAD_DIM)


@triton.jit
def _merge_parts(
    partial_ptr,
    partial_mass_ptr,
    merges_ptr,
    out_ptr,
    log_mass_ptr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):
    await_inputs(EARLY)
    merge_ptr, kv_head = merges_ptr + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    member = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    _, index, exists = _locate(merge_ptr, kv_head, member, KV_HEADS, GROUP)
    begin, end = tl.load(merge_ptr + 3), tl.load(merge_ptr + 4)
    if begin < end:
        dims = tl.arange(0, PADDED_DIM)[None, None, :]
        weighted = tl.zeros([WIDTH, PADDED_DIM], tl.float32)
        peak = tl.full([WIDTH], -1e30, tl.float32)
        mass = tl.zeros([WIDTH], tl.float32)
        for first in range(begin, end, DEPTH):
            part = first + tl.arange(0, DEPTH)[:, None]
            at = (part.to(tl.int64) * KV_HEADS + kv_head) * LIVE + member[None, :]
            written = (part < end) & exists[None, :]
            log_mass = tl.load(partial_mass_ptr + at, written, -1e30)
            inside = written[:, :, None] & (dims < HEAD_DIM)
            partial = tl.load(partial_ptr + at[:, :, None] * HEAD_DIM + dims, inside, 0.0)
            new_peak = tl.maximum(peak, tl.max(log_mass, 0))
            weights, decay = tl.exp2(log_mass - new_peak[None, :]), tl.exp2(peak - new_peak)
            weighted = weighted * decay[:, None] + tl.sum(partial * weights[:, :, None], 0)
            mass = mass * decay + tl.sum(weights, 0)
            peak = new_peak
        _write(out_ptr, log_mass_ptr, index, exists, weighted, peak, mass, HEAD_DIM)
