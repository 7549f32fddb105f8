"""Top-k and top-p with no sort. `cpu_sampling.cutoff` is its reference.

A row's cutoff is the largest number that keeps enough tokens, or enough of the mass. It is found
bit by bit, with one pass over the row, which stays in L2, for each bit that the logits have.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 16384
_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}  # that count, of a float32's


def cutoffs(logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """For each row, a number that just the logits to keep reach. A `top_k` of 0 keeps all."""
    rows, vocab_size = logits.shape
    out = torch.empty_like(temperatures)
    tile, bits = min(_TILE, triton.next_power_of_2(vocab_size)), _BITS[logits.dtype]
    _cutoffs[(rows,)](
        logits, temperatures, top_ks, top_ps, out, vocab_size, tile, bits, num_warps=16
    )
    return out


@triton.jit
def _from_rank(rank):
    """The float32 with this place among them all, in ascending order. NaNs are at both ends."""
    bits = tl.where(rank >= 2**31, rank - 2**31, 2**32 - 1 - rank)
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _kept(row_ptr, cutoff, peak, heat, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr):
    """The mass of the logits that reach the cutoff, or with no `heat` their number."""
    total = tl.zeros([TILE], tl.float32)
    for first in range(0, VOCAB_SIZE, TILE):
        token = first + tl.arange(0, TILE)
        logits = tl.load(row_ptr + token, token < VOCAB_SIZE, float("-inf")).to(tl.float32)
        if heat is None:
            total += tl.where(logits >= cutoff, 1.0, 0.0)
        else:
            total += tl.where(logits >= cutoff, tl.exp((logits - peak) / heat), 0.0)
    return tl.sum(total, 0)


@triton.jit
def _search(
    row_ptr, goal, peak, heat, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr, BITS: tl.constexpr
):
    rank, bit = tl.zeros([], tl.int64), tl.full([], 2**31, tl.int64)
    for _ in range(BITS):
        enough = _kept(row_ptr, _from_rank(rank + bit), peak, heat, VOCAB_SIZE, TILE) >= goal
        rank, bit = tl.where(enough, rank + bit, rank), bit >> 1
    found = _from_rank(rank)
    return tl.where(found == found, found, float("-inf"))


@triton.jit
def _cutoffs(
    logits_ptr,
    temperatures_ptr,
    top_ks_ptr,
    top_ps_ptr,
    out_ptr,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * VOCAB_SIZE
    top_k, top_p = tl.load(top_ks_ptr + row), tl.load(top_ps_ptr + row)
    cutoff = tl.full([], float("-inf"), tl.float32)
    if top_k > 0:
        cutoff = _search(row_ptr, top_k.to(tl.float32), None, None, VOCAB_SIZE, TILE, BITS)
    if top_p < 1:
        peaks = tl.full([TILE], float("-inf"), tl.float32)
        for first in range(0, VOCAB_SIZE, TILE):
            token = first + tl.arange(0, TILE)
            logits = tl.load(row_ptr + token, token < VOCAB_SIZE, float("-inf"))
            peaks = tl.maximum(peaks, logits.to(tl.float32))
        peak, heat = tl.max(peaks, 0), tl.load(temperatures_ptr + row)
        # The likeliest token weighs 1, and is kept however small `top_p` is.
        goal = tl.maximum(top_p * _kept(row_ptr, cutoff, peak, heat, VOCAB_SIZE, TILE), 0.5)
        cutoff = tl.maximum(cutoff, _search(row_ptr, goal, peak, heat, VOCAB_SIZE, TILE, BITS))
    tl.store(out_ptr + row, cutoff)
