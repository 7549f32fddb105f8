"""Attention that reads keys and values through block tables.

`queries` and `out` are [rows, heads, head_dim]. `cache` is one layer's
[blocks, block_tokens, 2, kv_heads, head_dim]. A row's block table begins at
`tables[table_starts[row]]`. One program serves all the query heads of a KV head, so they share each
read. A slot past a sequence's end is never loaded, so it may hold anything.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LEAST_DOT = 16  # tl.dot takes no smaller side
_MERGED_PARTS = 16


def decode_attention(
    queries: Tensor,
    cache: Tensor,
    tables: Tensor,
    table_starts: Tensor,
    parts: Tensor,
    part_bounds: Tensor,
    out: Tensor,
) -> None:
    """Attention for the leading rows, each the one new token of its sequence.

    Contexts are split into `parts` of (row, begin, end), which run in parallel. A row's parts are
    those from `part_bounds[row]` to `part_bounds[row + 1]`. A row with none gets zeros.
    """
    heads, head_dim = queries.shape[1:]
    shape = _shape(queries, cache)
    partial = queries.new_empty(len(parts), heads, head_dim, dtype=torch.float32)
    log_mass = queries.new_empty(len(parts), heads, dtype=torch.float32)
    _decode_part[(len(parts) * shape["KV_HEADS"],)](
        queries,
        cache,
        tables,
        table_starts,
        parts,
        partial,
        log_mass,
        PADDED_GROUP=max(_LEAST_DOT, triton.next_power_of_2(shape["GROUP"])),
        num_warps=4,
        **shape,
    )
    _merge_parts[(len(part_bounds) - 1, heads)](
        partial, log_mass, part_bounds, out, heads, head_dim, shape["PADDED_DIM"], _MERGED_PARTS
    )


def prefill_attention(
    queries: Tensor,
    cache: Tensor,
    tables: Tensor,
    table_starts: Tensor,
    positions: Tensor,
    tiles: Tensor,
    out: Tensor,
) -> None:
    """Causal attention for chunks, whose own KV is already in the cache.

    A chunk of n rows has n * group queries for each KV head, token by token. Each of `tiles` is
    (the chunk's first row, n, offset), and takes `tile_queries(cache)` of them from that offset.
    """
    shape = _shape(queries, cache)
    _prefill_tile[(len(tiles) * shape["KV_HEADS"],)](
        queries,
        cache,
        tables,
        table_starts,
        positions,
        tiles,
        out,
        TILE_QUERIES=tile_queries(cache),
        num_warps=4 if _is_wide(cache) else 8,
        **shape,
    )


def tile_queries(cache: Tensor) -> int:
    return 32 if _is_wide(cache) else 128


def _is_wide(cache: Tensor) -> bool:
    """Whether tiles must be small to fit in shared memory."""
    return cache.itemsize > 2 or cache.shape[-1] > 128


def _shape(queries: Tensor, cache: Tensor) -> dict[str, Any]:
    _, block_tokens, _, kv_heads, head_dim = cache.shape
    return {
        "SCALE": math.log2(math.e) / math.sqrt(head_dim),  # scores are powers of 2
        "KV_HEADS": kv_heads,
        "GROUP": queries.shape[1] // kv_heads,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": max(_LEAST_DOT, triton.next_power_of_2(head_dim)),
        "BLOCK_TOKENS": block_tokens,
        "TILE_KEYS": 32 if _is_wide(cache) else 64,
        "num_stages": 2 if _is_wide(cache) else 3,
    }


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
    last_visible,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """Folds the keys from `begin` to `end` into a running softmax.

    With no `last_visible` position, the range is whole tiles that every query sees.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    for first in range(begin, end, TILE_KEYS):
        context = first + tl.arange(0, TILE_KEYS)
        if last_visible is None:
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
        if last_visible is not None:
            scores = tl.where(context[None, :] <= last_visible, scores, float("-inf"))
        # Every query sees a key of the first tile, so from there on the peak is finite.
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
def _decode_part(
    queries_ptr,
    cache_ptr,
    tables_ptr,
    table_starts_ptr,
    parts_ptr,
    partial_ptr,
    log_mass_ptr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
):
    part, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row = tl.load(parts_ptr + 3 * part)
    begin, end = tl.load(parts_ptr + 3 * part + 1), tl.load(parts_ptr + 3 * part + 2)
    if begin < end:  # a graph's grid has room for more parts than most steps need
        member, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)[None, :]
        inside = (member < GROUP)[:, None] & (dims < HEAD_DIM)
        source = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + member
        weighted, peak, mass = _accumulate(
            tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32),
            tl.full([PADDED_GROUP], float("-inf"), tl.float32),
            tl.zeros([PADDED_GROUP], tl.float32),
            tl.load(queries_ptr + source[:, None] * HEAD_DIM + dims, inside, 0.0),
            cache_ptr + kv_head * HEAD_DIM,
            tables_ptr + tl.load(table_starts_ptr + row),
            begin,
            end,
            end - 1,
            SCALE,
            KV_HEADS,
            HEAD_DIM,
            BLOCK_TOKENS,
            TILE_KEYS,
        )
        target = tl.program_id(0).to(tl.int64) * GROUP + member
        tl.store(partial_ptr + target[:, None] * HEAD_DIM + dims, weighted / mass[:, None], inside)
        tl.store(log_mass_ptr + target, peak + tl.log2(mass), member < GROUP)


@triton.jit
def _merge_parts(
    partial_ptr,
    log_mass_ptr,
    part_bounds_ptr,
    out_ptr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_PARTS: tl.constexpr,
):
    row, head = tl.program_id(0), tl.program_id(1)
    begin, end = tl.load(part_bounds_ptr + row), tl.load(part_bounds_ptr + row + 1)
    dims = tl.arange(0, PADDED_DIM)
    weighted = tl.zeros([PADDED_DIM], tl.float32)
    peak = tl.full([], float("-inf"), tl.float32)
    mass = tl.zeros([], tl.float32)
    for first in range(begin, end, TILE_PARTS):
        part = first + tl.arange(0, TILE_PARTS)
        source = part.to(tl.int64) * HEADS + head
        log_mass = tl.load(log_mass_ptr + source, part < end, float("-inf"))
        inside = (part < end)[:, None] & (dims < HEAD_DIM)[None, :]
        partial = tl.load(partial_ptr + source[:, None] * HEAD_DIM + dims[None, :], inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(log_mass, 0))
        weights, decay = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * decay + tl.sum(partial * weights[:, None], 0)
        mass = mass * decay + tl.sum(weights, 0)
        peak = new_peak
    # The heaviest part weighs 1, so the floor changes only a row with no parts.
    merged = (weighted / tl.maximum(mass, 1.0)).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (row.to(tl.int64) * HEADS + head) * HEAD_DIM + dims, merged, dims < HEAD_DIM)


@triton.jit
def _prefill_tile(
    queries_ptr,
    cache_ptr,
    tables_ptr,
    table_starts_ptr,
    positions_ptr,
    tiles_ptr,
    out_ptr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
):
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first_row = tl.load(tiles_ptr + 3 * tile)
    count, offset = tl.load(tiles_ptr + 3 * tile + 1), tl.load(tiles_ptr + 3 * tile + 2)
    start = tl.load(positions_ptr + first_row)
    table_ptr = tables_ptr + tl.load(table_starts_ptr + first_row)
    head_ptr = cache_ptr + kv_head * HEAD_DIM

    query = offset + tl.arange(0, TILE_QUERIES)[:, None]
    token, dims = query // GROUP, tl.arange(0, PADDED_DIM)[None, :]
    inside = (token < count) & (dims < HEAD_DIM)
    head = ((first_row + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + query % GROUP
    queries = tl.load(queries_ptr + head * HEAD_DIM + dims, inside, 0.0)

    # Keys before the diagonal need no mask, and they are nearly all of a long context.
    diagonal = (start + offset // GROUP + 1) // TILE_KEYS * TILE_KEYS
    end = start + tl.minimum(count, (offset + TILE_QUERIES - 1) // GROUP + 1)
    weighted = tl.zeros([TILE_QUERIES, PADDED_DIM], tl.float32)
    peak = tl.full([TILE_QUERIES], float("-inf"), tl.float32)
    mass = tl.zeros([TILE_QUERIES], tl.float32)
    weighted, peak, mass = _accumulate(
        weighted, peak, mass, queries, head_ptr, table_ptr, 0, diagonal, None,
        SCALE, KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_KEYS,
    )  # fmt: skip
    weighted, peak, mass = _accumulate(
        weighted, peak, mass, queries, head_ptr, table_ptr, diagonal, end, start + token,
        SCALE, KV_HEADS, HEAD_DIM, BLOCK_TOKENS, TILE_KEYS,
    )  # fmt: skip
    tl.store(out_ptr + head * HEAD_DIM + dims, (weighted / mass[:, None]).to(queries.dtype), inside)
