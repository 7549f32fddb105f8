"""Gumbel-max sampling in one read of the logits. `cpu_sampling.pick` is its reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker_runtime.kernels.cutoffs import cutoffs

_TILE = 2048


def pick(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, keys: Tensor
) -> Tensor:
    """Each row's largest `logit + temperature * noise`, among logits that pass its filters."""
    rows, vocab_size = logits.shape
    tiles = triton.cdiv(vocab_size, _TILE)
    scores = logits.new_empty(rows, tiles, dtype=torch.float32)
    tokens = logits.new_empty(rows, tiles, dtype=torch.int32)
    least = cutoffs(logits, temperatures, top_ks, top_ps)
    _best_of_tile[(rows, tiles)](
        logits, temperatures, least, keys, scores, tokens, vocab_size, _TILE
    )
    return tokens.gather(1, scores.argmax(dim=1, keepdim=True)).squeeze(1).long()


@triton.jit
def _gumbel(key, token):
    bits = token.to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    top = (bits >> 33).to(tl.int32).to(tl.float32)
    uniform = tl.minimum((top + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log1p(-uniform), by its series where 1 - uniform would lose the digits that matter.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 2.0**-6, series, -tl.log(1 - uniform)))


@triton.jit
def _best_of_tile(
    logits_ptr,
    temperatures_ptr,
    cutoffs_ptr,
    keys_ptr,
    scores_ptr,
    tokens_ptr,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tile * TILE + tl.arange(0, TILE)
    inside = token < VOCAB_SIZE
    logits = tl.load(logits_ptr + row * VOCAB_SIZE + token, inside, 0.0).to(tl.float32)
    scores = logits + tl.load(temperatures_ptr + row) * _gumbel(tl.load(keys_ptr + row), token)
    # NaN fails the comparison and ties go to the left, so the winner is always in the vocabulary.
    scores = tl.where(inside & (logits >= tl.load(cutoffs_ptr + row)), scores, float("-inf"))
    best, index = tl.max(scores, 0, return_indices=True)
    target = row * tl.num_programs(1) + tile
    tl.store(scores_ptr + target, best)
    tl.store(tokens_ptr + target, tile * TILE + index)
