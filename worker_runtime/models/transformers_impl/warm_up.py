"""Runs the steps that would otherwise be the first to compile a kernel or run out of memory."""

import torch

from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.batch import Batch, passes
from worker_runtime.models.sampling import sampler
from worker_runtime.models.staging import Staging
from worker_runtime.models.torch_backend import Runner

_SPLIT_CONTEXT_TOKENS = 2048  # attention to this many is divided into parts, and merged
_SAMPLING = Sampling(1.0, top_k=2, top_p=0.5)


@torch.inference_mode()
def warm_up(runner: Runner, pool: torch.Tensor, context_tokens: int) -> None:
    """The largest pass, then a decode and a chunk far into a context. All use the first block."""
    table, staging = [0] * max(runner.pass_tokens, _SPLIT_CONTEXT_TOKENS), Staging(pool.device)
    pool[:, 0].zero_()
    prompt = Slice([0] * min(runner.pass_tokens, context_tokens), 0, table, _SAMPLING)
    largest = next(passes([prompt] * -(-runner.pass_tokens // context_tokens), runner.pass_tokens))
    end = min(context_tokens, _SPLIT_CONTEXT_TOKENS)
    far = [[Slice([0] * count, end - count, table, _SAMPLING)] for count in (1, 2)]
    for slices in (largest, *far):
        logits = runner.forward(Batch.of(slices, pool.shape[2]), staging, torch.empty(0))[:1]
    for kind in (logits, logits.float()):  # penalized logits are float32
        sampler.sample(kind, [_SAMPLING], [0], runner.pick, staging)
    staging.end()
    staging.wait()
