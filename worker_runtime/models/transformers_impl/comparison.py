"""Compares a model's logits under Baton's attention with those under transformers' own."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.batch import Batch, passes
from worker_runtime.models.kv_pool import cache_shape
from worker_runtime.models.staging import Staging
from worker_runtime.models.torch_backend import Runner
from worker_runtime.models.transformers_impl import interface
from worker_runtime.models.transformers_impl.architecture import refusal
from worker_runtime.models.transformers_impl.model import TransformersModel

# Where each of two sequences has got to after each step: chunks, a mixed step, and decodes.
_STEPS = ((13, 21), (29, 22), (30, 23), (31, 24))
# The error that is allowed, as a share of the logits' spread, and the quantile of rows that it is
# allowed for. In 16 bits, rounding alone can send a token to other experts.
_TOLERANCES = {torch.float32: (5e-4, 1.0), torch.float16: (0.1, 0.5), torch.bfloat16: (0.25, 0.5)}


@torch.inference_mode()
def compare_with_eager(
    model: TransformersModel, make_runner: Callable[[Tensor], Runner], block_tokens: int
) -> None:
    """Raises LoadError if they differ. It leaves the model using Baton's attention."""
    rng, dtype = random.Random(0), model.module.dtype
    lengths = [min(length, model.context_tokens) for length in _STEPS[-1]]
    sequences = [rng.choices(range(model.vocab_size), k=length) for length in lengths]
    interface.use_attention(model.module, interface.EAGER)
    eager = [_eager_logits(model, sequence) for sequence in sequences]
    if not all(logits.isfinite().any(dim=1).all() for logits in eager):
        raise refusal(model.name, f"its logits are not finite in {dtype}: try another --dtype")

    interface.use_attention(model.module, interface.PAGED)
    blocks = -(-max(lengths) // block_tokens)  # for each sequence
    shape = cache_shape(model, len(sequences) * blocks, block_tokens)
    pool = torch.empty(shape, dtype=dtype, device=model.module.device)
    runner, staging = make_runner(pool), Staging(pool.device)
    actual, expected, starts = [], [], [0] * len(sequences)
    for ends in _STEPS:
        slices = []
        for index, sequence in enumerate(sequences):
            if chunk := sequence[starts[index] : ends[index]]:
                table = range(index * blocks, (index + 1) * blocks)
                slices.append(Slice(chunk, starts[index], table, Sampling()))
                starts[index] += len(chunk)
                expected.append(eager[index][starts[index] - 1])
        for part in passes(slices, runner.pass_tokens):
            logits = runner.forward(Batch.of(part, block_tokens), staging, torch.empty(0))
            actual.append(logits.float().cpu())

    tolerance, quantile = _TOLERANCES[dtype]
    errors = _errors(torch.cat(actual), torch.stack(expected), torch.finfo(dtype).eps)
    error = float(errors.quantile(quantile))
    if not error <= tolerance:  # it may be NaN
        raise refusal(
            model.name,
            f"with Baton's attention its logits differ from those of transformers' eager attention "
            f"by {error:.1%} of their spread, and {dtype} allows {tolerance:.1%}",
        )


def _eager_logits(model: TransformersModel, sequence: list[int]) -> Tensor:
    token_ids = torch.tensor([sequence], device=model.module.device)
    logits: Tensor = model.module(input_ids=token_ids, use_cache=False, return_dict=True).logits[0]
    return logits.float().cpu()


def _errors(actual: Tensor, expected: Tensor, eps: float) -> Tensor:
    """For each row. Logits that are all far from zero are rounded coarsely, which is let off."""
    # Some models rule tokens out with the lowest number that there is.
    possible = (expected > -1e4).all(dim=0) | expected.isnan().any(dim=0)
    actual, expected = actual[:, possible], expected[:, possible]
    excess = (actual - expected).norm(dim=1) - eps * expected.norm(dim=1)
    spread = (expected - expected.mean(dim=1, keepdim=True)).norm(dim=1)
    errors: Tensor = excess.clamp(min=0) / spread.clamp(min=eps)
    return errors
