"""The `Backend` of a real model: forward passes, then sampling."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from worker_runtime.backend import ModelCard, Sampled, Slice
from worker_runtime.models.batch import Batch, passes
from worker_runtime.models.config import ModelConfig
from worker_runtime.models.kv_pool import PagedKvPool
from worker_runtime.models.sampler import sample
from worker_runtime.models.transformer import Ops, Transformer


class Runner(Protocol):
    """Runs one model over one pool."""

    pass_tokens: int

    def forward(self, batch: Batch) -> Tensor:
        """Writes the batch's KV, and returns the head's input for its sampled rows."""

    def pick(self, logits: Tensor, temperatures: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
        """See `sampler.Pick`."""

    def wait(self) -> None:
        """Returns once the device has done all that was asked of it."""


class Platform(Protocol):
    """All that differs between a CPU and a GPU."""

    @property
    def device(self) -> torch.device: ...

    @property
    def ops(self) -> Ops: ...

    def working_bytes(self, config: ModelConfig, dtype: torch.dtype) -> int:
        """The memory to leave free for a step."""

    def runner(self, model: Transformer, cache: Tensor) -> Runner:
        """A runner with nothing left to compile. It may write to any block."""


@dataclass(frozen=True)
class TorchBackend:
    card: ModelCard
    kv: PagedKvPool
    model: Transformer
    runner: Runner

    @property
    def overlaps(self) -> bool:
        return False

    def launch(self, slices: Sequence[Slice]) -> Callable[[], Sampled]:
        sampled = Sampled(self.step(slices))
        return lambda: sampled

    @torch.inference_mode()
    def step(self, slices: Sequence[Slice]) -> list[int]:
        tokens: list[int] = []
        for sampled, logits in self.logits(slices):
            samplings = [s.sampling for s in sampled if s.sampling is not None]
            positions = [s.start + len(s.token_ids) for s in sampled]
            tokens += sample(logits, samplings, positions, self.runner.pick).tolist()
        # Even with no token to fetch: once a step is reported, a peer may read its KV.
        self.runner.wait()
        return tokens

    def logits(self, slices: Sequence[Slice]) -> Iterator[tuple[list[Slice], Tensor]]:
        """Runs the slices, and yields those that sample with their logits, pass by pass."""
        block_tokens = self.kv.cache.shape[2]
        for part in passes(slices, self.runner.pass_tokens):
            hidden = self.runner.forward(Batch.of(part, block_tokens))
            if sampled := [s for s in part if s.sampling is not None]:
                yield sampled, self.model.head(hidden)
