"""The `sampler.Pick` that needs no kernel of Baton's, on any device."""

import torch
from torch import Tensor

from worker_runtime.models.sampling import cpu_sampling

_ROWS_AT_ONCE = 16  # a row's temporaries take about 60 bytes for each logit


def pick(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, keys: Tensor
) -> Tensor:
    arguments = (logits, temperatures, top_ks, top_ps, keys)
    if logits.is_cpu:
        return cpu_sampling.pick(*arguments)
    parts = zip(*(torch.split(values, _ROWS_AT_ONCE) for values in arguments), strict=True)
    return torch.cat([pick_in_torch(*part) for part in parts])


def pick_in_torch(
    logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor, keys: Tensor
) -> Tensor:
    """`cpu_sampling.pick` for all rows at once, and with no wait for the device."""
    logits, heat, vocab_size = logits.float(), temperatures[:, None], logits.shape[1]
    ranked = logits.sort(descending=True).values
    least = ranked.gather(1, (top_ks.long()[:, None] - 1) % vocab_size)  # 0 keeps all
    weights = ((ranked - ranked[:, :1]) / heat).exp().where(ranked >= least, 0)
    mass = weights.cumsum(1, dtype=torch.float64)
    last = (mass < top_ps[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    least = torch.where(top_ps[:, None] < 1, ranked.gather(1, last), least)
    scores = logits + heat * _gumbel(keys, vocab_size)
    return scores.masked_fill_(logits < least, -torch.inf).argmax(1)


def _gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    """In int64, since torch has no arithmetic for uint64. Products wrap to the same bits."""

    def shifted(bits: Tensor, count: int) -> Tensor:
        return (bits >> count) & ((1 << 64 - count) - 1)

    tokens = torch.arange(vocab_size, device=keys.device)
    bits = tokens * (0x9E3779B97F4A7C15 - 2**64) + keys[:, None]
    bits = (bits ^ shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return cpu_sampling.gumbel_from_bits(shifted(bits, 33))
