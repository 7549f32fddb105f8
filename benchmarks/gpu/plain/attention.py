"""The plain baseline's own attention for decodes: flash decoding, in one untuned form.

A program takes the queries that share a KV head over one span of a sequence, so that the KV is read
once and a small batch still fills the GPU. A second kernel then weighs the spans together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_TOKENS = 64
_PROGRAMS = 512  # a few for each SM
_MOST_SPANS = 16
_LEAST_DOT = 16  # the shortest side that tl.dot takes


@triton.jit
def _attend_span(
    queries, kv, partial, log_sums, query_stride, length, span_tokens, scale,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence, kv_head, span = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    kv_heads = tl.num_programs(1)
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    heads, real = kv_head * GROUP + rows, rows < GROUP
    q = tl.load(queries + sequence * query_stride + heads[:, None] * DIM + dims, real[:, None], 0.0)
    top = tl.full([ROWS], float("-inf"), tl.float32)
    total, out = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM], tl.float32)
    for first in range(span * span_tokens, tl.minimum((span + 1) * span_tokens, length), TILE):
        tokens = first + tl.arange(0, TILE)
        keys = kv + ((sequence * length + tokens[:, None]) * 2 * kv_heads + kv_head) * DIM + dims
        inside = tokens < length
        scores = tl.dot(q, tl.trans(tl.load(keys, inside[:, None], 0.0))) * scale
        scores = tl.where(inside[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = tl.load(keys + kv_heads * DIM, inside[:, None], 0.0)
        out = out * decay[:, None] + tl.dot(weights.to(values.dtype), values)
        total, top = total * decay + tl.sum(weights, 1), new_top
    slots = (sequence * kv_heads * GROUP + heads) * tl.num_programs(2) + span
    tl.store(partial + slots[:, None] * DIM + dims, out / total[:, None], real[:, None])
    tl.store(log_sums + slots, top + tl.log(total), real)


@triton.jit
def _join_spans(partial, log_sums, out, spans, MOST: tl.constexpr, DIM: tl.constexpr):
    head, each, dims = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, DIM)
    slots, real = head * spans + each, each < spans
    logs = tl.load(log_sums + slots, real, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(partial + slots[:, None] * DIM + dims[None, :], real[:, None], 0.0)
    tl.store(out + head * DIM + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0))


def decode_attention(queries: Tensor, kv: Tensor) -> Tensor:
    """An `Attention` for one new token of each sequence. `head_dim` must be a power of two."""
    (sequences, _, heads, dim), (_, length, _, kv_heads, _) = queries.shape, kv.shape
    wanted = min(triton.cdiv(_PROGRAMS, sequences * kv_heads), _MOST_SPANS)
    span_tokens = triton.cdiv(length, wanted * _TILE_TOKENS) * _TILE_TOKENS
    spans, group = triton.cdiv(length, span_tokens), heads // kv_heads
    partial = queries.new_empty((sequences * heads, spans, dim), dtype=torch.float32)
    log_sums, out = partial.new_empty(partial.shape[:2]), queries.new_empty(queries.shape)
    rows = max(triton.next_power_of_2(group), _LEAST_DOT)
    _attend_span[sequences, kv_heads, spans](
        *(queries, kv, partial, log_sums, queries.stride(0), length, span_tokens, dim**-0.5),
        *(group, rows, dim, _TILE_TOKENS),
    )
    _join_spans[(sequences * heads,)](partial, log_sums, out, spans, _MOST_SPANS, dim)
    return out
