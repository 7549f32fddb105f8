"""Runs a forward pass with torch's own operations. The Triton kernels are tested against it."""

import torch
from torch import Tensor

from worker_runtime.fast_paths import ON_CPU, FastPath, FastPaths
from worker_runtime.models.batch import Batch
from worker_runtime.models.checkpoint.config import ModelShape
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.plain import ops as cpu_ops
from worker_runtime.models.plain.attention import GatheredAttention
from worker_runtime.models.sampling import cpu_sampling
from worker_runtime.models.staging import Staging

# Products are at full speed by this many rows. It also bounds a mask, of rows times context.
PASS_TOKENS = 512


class CpuPlatform:
    device = torch.device("cpu")
    lane = None

    def __init__(self, fast_paths: FastPaths = ON_CPU) -> None:
        self.fast_paths = fast_paths

    def pack(self, weight: Tensor) -> object:
        return cpu_ops.pack(weight) if FastPath.PACKED_WEIGHTS in self.fast_paths else weight

    def working_bytes(self, config: ModelShape, dtype: torch.dtype) -> int:
        return PASS_TOKENS * (config.activations_per_token + config.vocab_size) * dtype.itemsize

    def runner(self, model: Transformer, cache: Tensor) -> "CpuRunner":
        return CpuRunner(model, cache)


class CpuRunner:
    pass_tokens = PASS_TOKENS
    overlaps = False
    pick = staticmethod(cpu_sampling.pick)

    def __init__(self, model: Transformer, cache: Tensor) -> None:
        self._model = model
        self._ops = cpu_ops.CpuOps()
        self._cache = cache.flatten(1, 2).unbind()

    def enter(self) -> None:
        """Any thread will do as it is."""

    def forward(self, batch: Batch, staging: Staging, previous: Tensor) -> Tensor:
        attention = GatheredAttention(self._model, self._cache, batch)
        token_ids, rows = staging.upload(batch.token_ids), staging.upload(batch.sampled_rows)
        batch.feed(token_ids, previous)
        hidden = self._model.forward(token_ids, self._ops, attention, rows)
        return self._model.logits(hidden, self._ops)
