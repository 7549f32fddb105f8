"""Runs a forward pass with torch's own operations. The Triton kernels are tested against it."""

from collections.abc import Callable

import torch
from torch import Tensor

from worker_runtime.fast_paths import ON_CPU, FastPath, FastPaths
from worker_runtime.models.batch import Batch
from worker_runtime.models.checkpoint.config import ModelConfig, ModelShape
from worker_runtime.models.checks.in_use import PathsInUse, T
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.plain.attention import GatheredAttention
from worker_runtime.models.plain.ops import PlainOps, check_packing, pack
from worker_runtime.models.sampling import plain
from worker_runtime.models.staging import Staging

# Products are at full speed by this many rows. It also bounds a mask, of rows times context.
PASS_TOKENS = 512


class CpuPlatform:
    device = torch.device("cpu")
    lane = None
    pass_tokens = PASS_TOKENS

    def __init__(self, fast_paths: FastPaths = ON_CPU) -> None:
        self._in_use = PathsInUse(self.device, fast_paths)

    @property
    def fast_paths(self) -> FastPaths:
        return self._in_use.paths

    def check(self, shape: ModelShape, dtype: torch.dtype) -> None:
        """In this process, since a child would double the time that start-up takes."""
        if isinstance(shape, ModelConfig):
            self._in_use.attempt(FastPath.PACKED_WEIGHTS, lambda: check_packing(dtype))
        else:  # transformers' model code keeps its own weights
            self._in_use.paths -= {FastPath.PACKED_WEIGHTS}

    def attempt(self, path: FastPath, prepare: Callable[[], T]) -> T | None:
        return self._in_use.attempt(path, prepare)

    def pack(self, weight: Tensor) -> object:
        return pack(weight) if FastPath.PACKED_WEIGHTS in self.fast_paths else weight

    def working_bytes(self, config: ModelShape, dtype: torch.dtype) -> int:
        return PASS_TOKENS * (config.activations_per_token + config.vocab_size) * dtype.itemsize

    def runner(self, model: Transformer, cache: Tensor) -> "PlainRunner":
        return PlainRunner(model, cache)


class PlainRunner:
    """On any device. On a GPU, `enter` is its lane's."""

    pass_tokens = PASS_TOKENS
    overlaps = False
    pick = staticmethod(plain.pick)

    def __init__(
        self, model: Transformer, cache: Tensor, enter: Callable[[], None] = lambda: None
    ) -> None:
        self._model = model
        self._ops = PlainOps()
        self._cache = cache.flatten(1, 2).unbind()
        self._enter = enter

    def enter(self) -> None:
        self._enter()

    def forward(self, batch: Batch, staging: Staging, previous: Tensor) -> Tensor:
        attention = GatheredAttention(self._model, self._cache, batch)
        token_ids, rows = staging.upload(batch.token_ids), staging.upload(batch.sampled_rows)
        batch.feed(token_ids, previous)
        hidden = self._model.forward(token_ids, self._ops, attention, rows)
        return self._model.logits(hidden, self._ops)
