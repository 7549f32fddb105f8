"""Builds a worker's runner, with the kernels' variants that are fastest on its own SMs.

A path is dropped if one of its variants fails, or disagrees with the plain kernels.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from worker_runtime.backend import Slice
from worker_runtime.fast_paths import FastPath
from worker_runtime.models.batch import Batch
from worker_runtime.models.checks.agreement import KERNEL_ERROR, error_of
from worker_runtime.models.checks.in_use import PathsInUse
from worker_runtime.models.gpu import variants
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.runner import GpuRunner, Lane
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.settings import ModelSettings

log = logging.getLogger(__name__)

Run = Callable[[], Tensor]

_LEAST_GAIN = 0.005
_MODEL_ERROR = 0.1  # rounding adds up over all of a real model's layers


def fastest_runner(
    model: Transformer, cache: Tensor, settings: ModelSettings, lane: Lane, in_use: PathsInUse
) -> GpuRunner | None:
    """None if even the plain kernels fail. It overwrites the pool."""
    build = functools.partial(GpuRunner, model, cache, settings, lane=lane)

    def tuned(path: FastPath, runner: GpuRunner) -> GpuRunner:
        # cuDNN's share of a step is never in a graph.
        graphed = FastPath.GRAPHS in in_use.paths and path is not FastPath.CUDNN
        time_ms, ops = functools.partial(lane.time_ms, graphed=graphed), runner.ops
        for trial in variants.trials(path, model.config, settings, cache):
            if trial.start:
                prepare, limit = _attention(model, cache[0], trial), KERNEL_ERROR[cache.dtype]
            else:
                prepare, limit = _step(model, cache, trial), _MODEL_ERROR
            ops = choose(ops, trial.changes, prepare, time_ms, limit)
        return runner if ops is runner.ops else build(ops)

    def try_a_graph() -> float:
        """Variants are timed in graphs, and must not be blamed if none can be captured."""
        variants.require_decoding(settings)
        one_decode = _step(model, cache, variants.Trial("a step", [], 1, 0, 1))
        return lane.time_ms(one_decode(plain), graphed=True)

    plain = GpuOps.plain(model.config, cache.itemsize, lane.sms)
    runner = in_use.attempt(FastPath.TRITON, lambda: build(plain))
    if runner is None:
        return None
    in_use.attempt(FastPath.GRAPHS, try_a_graph)
    for path in variants.PATHS:
        runner = in_use.attempt(path, functools.partial(tuned, path, runner)) or runner
    log.info("kernels: %s", runner.ops)
    in_use.attempt(FastPath.GRAPHS, runner.capture_graphs)
    return runner


def choose(
    ops: GpuOps,
    changes: Iterable[variants.Change],
    prepare: Callable[[GpuOps], Run],
    time_ms: Callable[[Run], float],
    limit: float,
) -> GpuOps:
    """Tries the changes in turn, each on top of those that were kept."""
    run = prepare(ops)
    expected, best_ms = run(), time_ms(run)
    for change in changes:
        changed = change(ops)
        log.debug("trying %s", changed)
        run = prepare(changed)
        try:
            error_of("a variant", run(), expected, limit)
        except OutOfResources as error:
            log.debug("it does not fit this GPU: %s", error)
            continue
        ms = time_ms(run)
        log.debug("it takes %.3f ms against %.3f", ms, best_ms)
        if ms < best_ms * (1 - _LEAST_GAIN):
            ops, best_ms = changed, ms
    return ops


def _attention(model: Transformer, layer: Tensor, trial: variants.Trial) -> Callable[[GpuOps], Run]:
    """Attention over a layer of noise. In a small pool, blocks are read more than once."""
    _, _, sequences, start, rows = trial
    blocks, block_tokens = layer.shape[:2]
    free, each = itertools.cycle(range(blocks)), -(-(start + rows) // block_tokens)
    tables = [list(itertools.islice(free, each)) for _ in range(sequences)]
    batch = Batch.of([Slice([0] * rows, start, table, None) for table in tables], block_tokens)
    # A failed capture leaves the default generator unusable.
    generator = torch.Generator(layer.device).manual_seed(0)
    layer.normal_(generator=generator)
    queries = layer.new_empty(sequences * rows, model.config.heads, model.config.head_dim)
    queries.normal_(std=2, generator=generator)
    return lambda ops: functools.partial(
        ops.attend, queries, layer, *ops.upload(batch, layer.device)
    )


def _step(model: Transformer, cache: Tensor, trial: variants.Trial) -> Callable[[GpuOps], Run]:
    """A whole step of a few decodes, in which no weight is still in L2 from the last run."""
    batch = Batch.of([Slice([1], 0, [0], None)] * trial.sequences, cache.shape[2])
    return lambda ops: functools.partial(
        ops.forward, model, cache, *ops.upload(batch, cache.device)
    )
