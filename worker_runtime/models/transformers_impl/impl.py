"""The `ModelImpl` of transformers' model code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import FastPath
from worker_runtime.models.memory import Budget
from worker_runtime.models.model_impl import BuiltModel
from worker_runtime.models.torch_backend import Platform, Runner
from worker_runtime.models.transformers_impl import architecture
from worker_runtime.models.transformers_impl.comparison import compare_with_eager
from worker_runtime.models.transformers_impl.model import TransformersModel, load_weights
from worker_runtime.models.transformers_impl.runner import TransformersRunner
from worker_runtime.models.transformers_impl.warm_up import warm_up
from worker_runtime.settings import ModelSettings


class TransformersImpl:
    def __init__(self, settings: ModelSettings, raw: Mapping[str, Any]) -> None:
        self._settings = settings
        self._raw = raw
        with self._explaining_failures():
            self._skeleton = architecture.build_skeleton(raw)

    def check_memory(self, budget: Budget) -> None:
        budget.check_weights(self._skeleton.num_parameters())  # only a trace shows the KV's size

    def build(
        self,
        files: Sequence[Path] | None,
        platform: Platform,
        dtype: torch.dtype,
        progress: Callable[[str], None],
    ) -> BuiltModel:
        settings = self._settings
        with self._explaining_failures():
            model = load_weights(self._raw, self._skeleton, files, platform.device, dtype)
            platform.check(model, dtype)
            make_runner = partial(TransformersRunner, model, platform)
            progress("comparing logits with transformers' eager attention")

            def agrees() -> bool:
                compare_with_eager(model, make_runner, settings.block_tokens)
                return True

            # Its windows and caps compile other kernels than the ones that were checked.
            if not platform.attempt(FastPath.TRITON, agrees):
                agrees()
        progress(f"{model.name} agrees, and is served up to {model.context_tokens} tokens")
        return BuiltModel(model, model, model.identity, partial(self._warm_runner, model))

    def _warm_runner(self, model: TransformersModel, platform: Platform, pool: Tensor) -> Runner:
        runner = TransformersRunner(model, platform, pool)
        if platform.lane:
            with self._explaining_failures():
                warm_up(runner, pool, model.context_tokens)
        return runner

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """A bad config or an unusual model can make transformers raise anything."""
        try:
            yield
        except (LoadError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            raise LoadError(
                f"cannot run {self._settings.model} with transformers' model code ({cause})"
            ) from error
