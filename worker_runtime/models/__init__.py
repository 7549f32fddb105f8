"""Llama, Qwen2 and Qwen3 in torch, behind `worker_runtime.backend.Backend`."""

import os
from collections.abc import Callable

from worker_runtime.backend import Backend, LoadError
from worker_runtime.settings import ModelSettings


def load(settings: ModelSettings, progress: Callable[[str], None]) -> Backend:
    """Returns the model ready to step, and tells `progress` of each stage. Raises LoadError."""
    _limit_spinning()
    try:
        from worker_runtime.models.loader import load_backend
    except ModuleNotFoundError as error:
        raise LoadError(
            f"a real model needs {error.name}: install baton-scheduler[worker], or use --model toy"
        ) from error
    return load_backend(settings, progress)


def _limit_spinning() -> None:
    """Lets idle OpenMP threads spin across the gap between two operations, and no longer.

    By default they spin for milliseconds, on cores that a sibling worker needs. The runtimes read
    these variables once, when torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")
