"""A few layers of a model's shape with random weights, and what plain torch makes of them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.batch import Batch, passes
from worker_runtime.models.checkpoint.weights import RandomWeights
from worker_runtime.models.checks.agreement import compare
from worker_runtime.models.checks.case import Case
from worker_runtime.models.gpu import sizes
from worker_runtime.models.kv_pool import cache_shape
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.plain.runner import PlainRunner
from worker_runtime.models.staging import Staging
from worker_runtime.models.torch_backend import Runner

_VOCAB_SIZE = 256  # the real one would only make the weights large
_POOL_TOKENS = 2048
_STEP_KERNELS = 4


class _Weights(RandomWeights):
    def read(self, name: str, *shape: int) -> Tensor:
        """Norms of all ones would hide a kernel that ignores them."""
        weight = super().read(name, *shape)
        if not name.endswith("norm.weight"):
            return weight
        return torch.linspace(0.5, 1.5, len(weight), dtype=weight.dtype, device=weight.device)


class Reference:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.device, self.dtype = torch.device(case.device), getattr(torch, case.dtype)
        self._generator = torch.Generator(self.device).manual_seed(0)
        config = replace(case.config, vocab_size=_VOCAB_SIZE)
        self.model = Transformer(config, _Weights(self.device, self.dtype), lambda weight: weight)
        blocks = 8 + _POOL_TOKENS // case.block_tokens  # each sequence may leave one part empty
        self.cache = self.noise(*cache_shape(config, blocks, case.block_tokens))

    def noise(self, *shape: int) -> Tensor:
        empty = torch.empty(shape, dtype=self.dtype, device=self.device)
        return empty.normal_(generator=self._generator)

    def slices(self, *spans: tuple[int, int]) -> list[Slice]:
        """For each start and count. Blocks are out of order, and repeat in a full pool."""
        free, block_tokens = itertools.cycle(range(self.cache.shape[1])[::-1]), self.cache.shape[2]
        return [
            Slice(
                [(7 * position + 1) % _VOCAB_SIZE for position in range(start, start + count)],
                start,
                list(itertools.islice(free, -(-(start + count) // block_tokens))),
                Sampling(),
            )
            for start, count in spans
        ]

    def compare_steps(self, runner: Runner) -> Iterator[float]:
        """The runner is one over `cache`. Steps of one kind differ, to catch a stale input."""
        decodes = [(70, 1), (0, 1), (9, 1)][: self.case.max_sequences]
        chunk = min(sizes.pass_tokens(self.case) - len(decodes), 300)
        steps = {
            "a step with a chunk": [*decodes[1:], (20, chunk)],
            "a step of decodes": decodes,
            "another step of decodes": [(start + 3, 1) for start, _ in decodes],
        }
        for name, spans in steps.items():
            # Large values make attention count for more than the residual.
            self.cache.normal_(generator=self._generator)[:, :, :, 1] *= 4
            yield from self._compare_step(name, runner, self.slices(*spans))

    def _compare_step(self, name: str, runner: Runner, slices: list[Slice]) -> Iterator[float]:
        plain_cache = self.cache.clone()
        logits = self.step(PlainRunner(self.model, plain_cache), slices)
        yield compare(
            f"the logits of {name}", lambda: self.step(runner, slices), logits, _STEP_KERNELS
        )
        ours, theirs = (cache.flatten(0, 3) for cache in (self.cache, plain_cache))
        yield compare(f"the KV of {name}", lambda: ours, theirs, _STEP_KERNELS)

    def step(self, runner: Runner, slices: list[Slice]) -> Tensor:
        staging, previous = Staging(self.device), self.cache.new_empty(0, dtype=torch.int64)
        batches = [Batch.of(p, self.cache.shape[2]) for p in passes(slices, runner.pass_tokens)]
        logits = torch.cat([runner.forward(batch, staging, previous) for batch in batches])
        staging.end()
        staging.wait()
        return logits
