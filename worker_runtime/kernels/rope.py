"""All that lies between the QKV projection and attention: qk-norm, RoPE and the write of KV."""

import triton
import triton.language as tl
from torch import Tensor

from worker_runtime.kernels.early import await_inputs, launched

_TILE_HEADS = 16


def rotate_and_store(
    qkv: Tensor,
    qk_norm: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    cache: Tensor,
    early: bool = False,
) -> Tensor:
    """Returns the queries, [rows, heads, head_dim]. A row whose slot is negative stores nothing.

    `cache` is one layer's: [blocks, block_tokens, 2, kv_heads, head_dim].
    """
    kv_heads, head_dim = cache.shape[3:]
    all_heads = qkv.shape[1] // head_dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads, head_dim)
    _rotate_and_store[(len(qkv), triton.cdiv(all_heads, _TILE_HEADS))](
        qkv,
        qk_norm,
        cos,
        sin,
        slots,
        queries,
        cache,
        EPS=eps,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_dim // 2,
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        TILE_HEADS=_TILE_HEADS,
        **launched(early),
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv_ptr,
    norm_ptr,
    cos_ptr,
    sin_ptr,
    slots_ptr,
    queries_ptr,
    cache_ptr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    EARLY: tl.constexpr,
):
    await_inputs(EARLY)
    # A row of `qkv` is query heads, key heads, then value heads, and a slot is the last two.
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    rotates = head < HEADS + KV_HEADS
    within = head * 2 * HALF + pair

    source = qkv_ptr + row * (HEADS + 2 * KV_HEADS) * 2 * HALF + within
    given_low, given_high = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    low, high = given_low.to(tl.float32), given_high.to(tl.float32)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPS)[:, None]
        low *= scale * tl.load(norm_ptr + within, inside & rotates, 0.0).to(tl.float32)
        high *= scale * tl.load(norm_ptr + within + HALF, inside & rotates, 0.0).to(tl.float32)
    cos = tl.load(cos_ptr + row * HALF + pair, pair < HALF, 0.0)
    sin = tl.load(sin_ptr + row * HALF + pair, pair < HALF, 0.0)
    out_low = tl.where(rotates, (low * cos - high * sin).to(given_low.dtype), given_low)
    out_high = tl.where(rotates, (high * cos + low * sin).to(given_low.dtype), given_high)

    query = queries_ptr + row * HEADS * 2 * HALF + within
    tl.store(query, out_low, inside & (head < HEADS))
    tl.store(query + HALF, out_high, inside & (head < HEADS))
    slot = tl.load(slots_ptr + row).to(tl.int64)
    stored = inside & (head >= HEADS) & (slot >= 0)
    target = cache_ptr + (slot * 2 * KV_HEADS - HEADS) * 2 * HALF + within
    tl.store(target, out_low, stored)
    tl.store(target + HALF, out_high, stored)
