"""Turns settings into a backend and the costs of its steps."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

from baton.costs import StepCosts
from baton.profile import load_profile
from worker_runtime import models
from worker_runtime.backend import Backend, LoadError
from worker_runtime.calibration import calibrate
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import WorkerSettings
from worker_runtime.toy import ToyModel

log = logging.getLogger(__name__)

Calibrated = tuple[Backend, StepCosts]
Load = Callable[[], Calibrated]

_TOY_KV_CONTEXTS = 8
_MAX_TOY_KV_TOKENS = 2**27


def load_backend(settings: WorkerSettings) -> Calibrated:
    if settings.model == "toy":
        return _load_toy(settings)
    log.info("loading %s", settings.model)
    return _calibrated(partial(models.load, settings, _progress), settings)  # this imports torch


def load_pair(roles: Mapping[str, WorkerSettings], pair: PairSettings) -> dict[str, Load]:
    """Loads what "decode" and "prefill" share, and returns what loads the rest of each."""
    model = roles["decode"].model
    if model == "toy":
        return {role: partial(_load_toy, settings) for role, settings in roles.items()}
    log.info("loading %s", model)
    makers = models.load_pair(roles, pair, _progress)
    return {role: partial(_calibrated, make, roles[role]) for role, make in makers.items()}


def _progress(stage: str) -> None:
    log.info("%s", stage)


def _calibrated(make: Callable[[], Backend], settings: WorkerSettings) -> Calibrated:
    backend = make()
    log.info("timing a few steps")
    return backend, calibrate(backend, settings)


def _load_toy(settings: WorkerSettings) -> Calibrated:
    kv_tokens = settings.kv_tokens or _TOY_KV_CONTEXTS * settings.toy_context_tokens
    if not settings.block_tokens <= kv_tokens <= _MAX_TOY_KV_TOKENS:
        raise LoadError(
            f"--kv-tokens must be from one block ({settings.block_tokens}) to "
            f"{_MAX_TOY_KV_TOKENS} for the toy model, not {kv_tokens}"
        )
    costs = StepCosts(memory_ms=settings.toy_step_ms)
    if settings.profile:
        costs = load_profile(settings.profile).costs
    blocks = kv_tokens // settings.block_tokens
    toy = ToyModel(blocks, settings.block_tokens, settings.toy_weights, settings.toy_context_tokens)
    return toy, costs
