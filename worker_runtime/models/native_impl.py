"""The `ModelImpl` of Baton's own forward pass."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from worker_runtime.models.checkpoint.config import parse_config
from worker_runtime.models.checkpoint.weights import RandomWeights, StoredWeights, Weights
from worker_runtime.models.memory import Budget
from worker_runtime.models.model_impl import BuiltModel
from worker_runtime.models.native.transformer import EMBEDDING, HEAD, Transformer
from worker_runtime.models.torch_backend import Platform


class NativeImpl:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        self._config = parse_config(raw)

    def check_memory(self, budget: Budget) -> None:
        budget.plan_blocks(self._config)

    def build(
        self,
        files: Sequence[Path] | None,
        platform: Platform,
        dtype: torch.dtype,
        progress: Callable[[str], None],
    ) -> BuiltModel:
        config, device = self._config, platform.device
        platform.check(config, dtype)
        weights: Weights = (
            RandomWeights(device, dtype) if files is None else StoredWeights(files, device, dtype)
        )
        if config.tied_embeddings and weights.differ(EMBEDDING, HEAD):
            progress(f"using the stored {HEAD}, although config.json ties it to the embedding")
            config = dataclasses.replace(config, tied_embeddings=False)
        model = Transformer(config, weights, platform.pack)
        identity = f"{config} {weights.digest()}"
        return BuiltModel(model, config, identity, lambda on, pool: on.runner(model, pool))
