"""The angles of rotary position embeddings."""

import math

import torch
from torch import Tensor

from worker_runtime.models.checkpoint.config import ModelConfig


def frequencies(config: ModelConfig) -> Tensor:
    """Radians a position, for each of a head's `head_dim / 2` pairs."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    plain: Tensor = 1.0 / config.rope_theta**exponents
    scaling = config.rope_scaling
    if scaling is None:
        return plain
    # Pairs that turn often within the original context stay as trained, those that turn seldom are
    # slowed by the whole factor, and those between are blended.
    turns = scaling.original_context_tokens / (2 * math.pi / plain)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept: Tensor = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    return (1 - kept) * plain / scaling.factor + kept * plain


def rotation(frequencies: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines in float32, each [tokens, head_dim / 2]."""
    angles = positions[:, None] * frequencies
    return angles.cos(), angles.sin()
