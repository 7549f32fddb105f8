"""What the loader needs from each way to run a model: Baton's own code, or transformers'."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from worker_runtime.models.checkpoint.config import ModelShape
from worker_runtime.models.memory import Budget
from worker_runtime.models.torch_backend import Platform, Runner


class BuiltModel(NamedTuple):
    model: object  # it holds the weights
    shape: ModelShape
    # It covers the config as well as the weights, which give other KV under another RoPE.
    identity: str
    make_runner: Callable[[Platform, Tensor], Runner]  # over a pool, as `Platform.runner`


class ModelImpl(Protocol):
    """It is made from a config, and refuses what it can before any weights are downloaded."""

    def check_memory(self, budget: Budget) -> None:
        """Raises LoadError if the config already shows that the model will not fit."""

    def build(
        self,
        files: Sequence[Path] | None,
        platform: Platform,
        dtype: torch.dtype,
        progress: Callable[[str], None],
    ) -> BuiltModel:
        """With no `files`, the weights are random."""
