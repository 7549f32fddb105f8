"""Logit biases, grammars' masks and min-p. Each returns its logits as they are, or a copy."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from worker_runtime.backend import Sampling
from worker_runtime.models.staging import Staging

_BITS = np.array([1 << bit for bit in range(8)], np.uint8)


def add_biases(logits: Tensor, samplings: Sequence[Sampling], staging: Staging) -> Tensor:
    """In float32, since 16 bits would round a logit near 100 to a half."""
    biased = [(row, s.logit_bias) for row, s in enumerate(samplings) if s.logit_bias]
    if not biased:
        return logits
    cells = [row * logits.shape[1] + np.fromiter(bias, np.int64) for row, bias in biased]
    biases = [np.fromiter(bias.values(), np.float32) for _, bias in biased]
    index = staging.upload(np.concatenate(cells))
    flat = logits.to(torch.float32, copy=True).view(-1)
    flat.index_copy_(0, index, flat.index_select(0, index) + staging.upload(np.concatenate(biases)))
    return flat.view(logits.shape)


def apply_masks(logits: Tensor, masks: Mapping[int, bytes], staging: Staging) -> Tensor:
    """`masks` are by row, as in `backend.Masks`. They are unpacked on the logits' device."""
    if not masks:
        return logits
    rows, vocab_size = logits.shape
    packed = ~np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
    banned = logits.new_zeros(rows, packed.shape[1], dtype=torch.uint8)
    banned.index_copy_(0, staging.upload(np.array(list(masks))), staging.upload(packed))
    unpacked = (banned[:, :, None] & staging.upload(_BITS)).bool().flatten(1)
    return logits.masked_fill(unpacked[:, :vocab_size], -torch.inf)


def apply_min_p(logits: Tensor, samplings: Sequence[Sampling], staging: Staging) -> Tensor:
    """Of the probabilities after temperature, as in vLLM."""
    if not any(s.min_p and s.temperature for s in samplings):
        return logits
    gaps = [s.temperature * math.log(s.min_p) if s.min_p else -math.inf for s in samplings]
    with np.errstate(over="ignore"):
        least = logits.amax(dim=1).float() + staging.upload(np.array(gaps, np.float32))
    return logits.masked_fill(logits < least[:, None], -torch.inf)
