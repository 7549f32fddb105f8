"""Hugging Face checkpoints in torch, behind `worker_runtime.backend.Backend`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from worker_runtime.backend import Backend, LoadError
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import ModelSettings


def load(settings: ModelSettings, progress: Callable[[str], None]) -> Backend:
    """Returns the model ready to step, and tells `progress` of each stage. Raises LoadError."""
    with _importing_torch():
        from worker_runtime.models.loader import load_backend
    return load_backend(settings, progress)


def load_pair(
    roles: Mapping[str, ModelSettings], pair: PairSettings, progress: Callable[[str], None]
) -> dict[str, Callable[[], Backend]]:
    """Loads one copy of the weights. For "decode" and "prefill", returns what makes its backend.

    Their settings differ only in `phases`.
    """
    with _importing_torch():
        from worker_runtime.models.pair_loader import load_shared
    return load_shared(roles, pair, progress)


@contextmanager
def _importing_torch() -> Iterator[None]:
    _limit_spinning()
    try:
        yield
    except ModuleNotFoundError as error:
        raise LoadError(
            f"a real model needs {error.name}: install baton-scheduler[worker], or use --model toy"
        ) from error


def _limit_spinning() -> None:
    """Lets idle OpenMP threads spin across the gap between two operations, and no longer.

    By default they spin for milliseconds, on cores that a sibling worker needs. The runtimes read
    these variables once, when torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")
