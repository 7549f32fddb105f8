"""The `sampler.Pick` of a CPU. It is in numpy, whose sort and argmax use SIMD."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]


def pick(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, keys: Tensor
) -> Tensor:
    """It goes by rows, so that temporaries stay in cache."""
    settings = (values.tolist() for values in (temperatures, top_ks, top_ps, keys))
    return torch.tensor(
        [_pick(*row) for row in zip(logits.float().numpy(), *settings, strict=True)]
    )


def cutoff(logits: Floats, temperature: float, top_k: int, top_p: float) -> float:
    """The least logit that passes top-k, and then top-p among those left."""
    if top_k:
        logits = logits[logits >= np.partition(logits, -top_k)[-top_k]]
    if top_p >= 1 or not len(logits):  # NaN passes nothing
        return float(logits.min(initial=np.inf))
    ranked = np.sort(logits)[::-1]
    mass = np.exp((ranked - ranked[0]) / temperature).cumsum(dtype=np.float64)
    return float(ranked[(mass < top_p * mass[-1]).sum()])


@np.errstate(over="ignore", invalid="ignore")
def _pick(logits: Floats, temperature: float, top_k: int, top_p: float, key: int) -> int:
    if not temperature:
        return int(logits.argmax())
    tokens = np.flatnonzero(~(logits < cutoff(logits, temperature, top_k, top_p)))
    return int(tokens[(logits[tokens] + temperature * _gumbel(key, tokens)).argmax()])


def _gumbel(key: int, tokens: NDArray[np.intp]) -> Floats:
    """Those outputs of SplitMix64, as Gumbel noise. The Triton kernel matches this."""
    bits = tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key % 2**64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return gumbel_from_bits(torch.from_numpy((bits >> np.uint64(33)).astype(np.int32))).numpy()


def gumbel_from_bits(bits: Tensor) -> Tensor:
    """From integers of 31 random bits."""
    uniform = ((bits + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
    # Winners come from uniforms near 0, where floats are dense, so rare tokens get their due.
    return -(-torch.log1p(-uniform)).log()
