"""Repetition, frequency and presence penalties, in that order."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from worker_runtime.backend import Slice
from worker_runtime.models.staging import Staging

_LEAST_REPETITION = 1e-9  # far from making a logit infinite


def penalize(logits: Tensor, slices: Sequence[Slice], staging: Staging) -> Tensor:
    """The logits as they are if no slice penalizes, and otherwise a changed copy in float32.

    Counts are taken anew from the history, so a sequence has no state to carry when it moves.
    """
    cells, terms = [], []
    for row, piece in enumerate(slices):
        if (sampling := piece.sampling) and sampling.penalizes:
            history = np.array(piece.history, np.int64)
            tokens, which = np.unique(history, return_inverse=True)
            counts = np.bincount(which[piece.prompt_tokens :], minlength=len(tokens))
            taken = sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
            repetition = max(sampling.repetition_penalty, _LEAST_REPETITION)
            cells.append(row * logits.shape[1] + tokens)
            terms.append(np.stack([np.full(len(tokens), repetition), taken]))
    if not cells:
        return logits
    index = staging.upload(np.concatenate(cells))
    factors, offsets = staging.upload(np.concatenate(terms, axis=1, dtype=np.float32))
    flat = logits.to(torch.float32, copy=True).view(-1)
    seen = flat.index_select(0, index)
    flat.index_copy_(0, index, torch.where(seen > 0, seen / factors, seen * factors) - offsets)
    return flat.view(logits.shape)
