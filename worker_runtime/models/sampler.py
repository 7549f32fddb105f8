"""Temperature, top-k and top-p, on the logits' device.

The token is the largest of `logit + temperature * noise`, with Gumbel noise that is a hash of the
seed, the position and the token's id. That draws from the softmax with no generator to carry when a
sequence moves. Unlike a search of the cumulative sum, it rarely changes when logits are rounded
differently, as they are in another batch.
"""

import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from worker_runtime.backend import Sampling

# Takes logits, and for each row a temperature, the least logit allowed and a key for the noise.
Pick = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

SORTED_ROWS = 64  # rows ranked at once, which bounds the memory that top-p takes
_MAX_TEMPERATURE = 1e9  # already uniform, and far from overflow


def sample(
    logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int], pick: Pick
) -> Tensor:
    """A token for each row. It never waits for the device, so it queues behind the forward pass."""
    if all(_is_greedy(s) for s in samplings):
        return logits.argmax(dim=1)
    device, vocab_size = logits.device, logits.shape[1]
    temperatures = [0 if _is_greedy(s) else min(s.temperature, _MAX_TEMPERATURE) for s in samplings]
    heat = upload(temperatures, torch.float32, device)
    keys = [_key(s.seed, position) for s, position in zip(samplings, positions, strict=True)]
    cutoffs = torch.full_like(heat, -torch.inf)
    filtered = [
        row
        for row, s in enumerate(samplings)
        if not _is_greedy(s) and (0 < s.top_k < vocab_size or s.top_p < 1)
    ]
    for first in range(0, len(filtered), SORTED_ROWS):
        rows = filtered[first : first + SORTED_ROWS]
        index = upload(rows, torch.int64, device)
        found = _cutoffs(logits[index], heat[index], [samplings[row] for row in rows])
        cutoffs.index_copy_(0, index, found)
    return pick(logits, heat, cutoffs, upload(keys, torch.int64, device))


def pick(logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
    """The `Pick` of the CPU. It goes by rows so that the noise's temporaries stay in cache."""
    scores = logits.to(torch.float32, copy=True)
    for row in temperatures.nonzero().flatten().tolist():
        scores[row] += temperatures[row] * _gumbel(int(keys[row]), logits.shape[1])
    return scores.where(logits >= cutoffs[:, None], -torch.inf).argmax(dim=1)


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from pageable memory could wait for all that is queued on the GPU."""
    staged = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature <= 0 or sampling.top_k == 1


def _key(seed: int, position: int) -> int:
    digest = xxhash.xxh3_64_digest(struct.pack("<qq", seed, position))
    return int.from_bytes(digest, "little", signed=True)


def _gumbel(key: int, count: int) -> Tensor:
    """The first `count` outputs of SplitMix64, as Gumbel noise. The Triton kernel matches this."""
    bits = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key % 2**64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    top = torch.from_numpy((bits >> np.uint64(33)).astype(np.int32))
    uniform = ((top + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    # Winners come from uniforms near 0, where floats are dense, so rare tokens get their due.
    return -(-torch.log1p(-uniform)).log()


def _cutoffs(logits: Tensor, temperatures: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Each row's least logit that passes top-k, and then top-p among those left."""
    device, vocab_size = logits.device, logits.shape[1]
    top_ks = [s.top_k if 0 < s.top_k < vocab_size else vocab_size for s in samplings]
    top_k = upload(top_ks, torch.int64, device)[:, None]
    top_p = upload([s.top_p for s in samplings], torch.float32, device)[:, None]
    ranked = _largest(logits, max(top_ks))
    mass = ((ranked - ranked[:, :1]) / temperatures[:, None].clamp(min=1e-30)).exp_().cumsum_(1)
    short = (mass < top_p * mass.gather(1, top_k - 1)).sum(dim=1, keepdim=True)
    last = torch.where(top_p < 1, short.minimum(top_k - 1), top_k - 1)
    return ranked.gather(1, last).squeeze(1)


def _largest(logits: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, descending, in float32."""
    if logits.is_cpu:  # numpy's sort uses SIMD, and torch's does not
        return torch.from_numpy(np.sort(logits.float().numpy())[:, -count:]).flip(1)
    if count == logits.shape[1]:
        return logits.sort(descending=True).values.float()
    return logits.topk(count).values.float()
