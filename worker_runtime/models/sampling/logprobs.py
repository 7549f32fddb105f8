"""How likely the model found the tokens that were chosen, and the likeliest ones."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from worker_runtime.backend import Logprobs, Sampling
from worker_runtime.models.staging import Staging


def start_logprobs(
    logits: Tensor, tokens: Tensor, samplings: Sequence[Sampling], staging: Staging
) -> Callable[[], list[Logprobs]]:
    """Returns a function that, once the step has ended, gives one for each row that asks."""
    counts = {row: s.logprobs for row, s in enumerate(samplings) if s.logprobs is not None}
    if not counts:
        return list
    rows = staging.upload(np.array(list(counts)))
    every = logits.index_select(0, rows).log_softmax(dim=1, dtype=torch.float32)
    chosen = every.gather(1, tokens.index_select(0, rows)[:, None]).squeeze(1)
    top, top_ids = every.topk(min(max(counts.values()), logits.shape[1]))
    on_host = [staging.download(values) for values in (chosen, top_ids, top)]

    def read() -> list[Logprobs]:
        found = zip(counts.values(), *(values.tolist() for values in on_host), strict=True)
        return [Logprobs(own, ids[:count], best[:count]) for count, own, ids, best in found]

    return read
