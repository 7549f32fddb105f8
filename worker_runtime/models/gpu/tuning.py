"""Chooses among the kernels' variants at start-up, by timing them on the GPU that will run them.

A variant is taken only if it runs, agrees with the plain one, and is faster.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from worker_runtime.backend import Slice
from worker_runtime.kernels import thin
from worker_runtime.models.batch import Batch
from worker_runtime.models.checkpoint.config import ModelConfig
from worker_runtime.models.checkpoint.files import first_line
from worker_runtime.models.gpu import dense_context
from worker_runtime.models.gpu.ops import FarContexts, GpuOps
from worker_runtime.models.gpu.plan import Plan, pack, unpack
from worker_runtime.models.gpu.runner import Lane
from worker_runtime.models.native.transformer import Transformer

log = logging.getLogger(__name__)

Change = Callable[[GpuOps], GpuOps]

# Keys, warps and stages. The block table's load takes stages too, so 5 buffers the keys twice.
_DECODE_TILINGS = ((64, 4, 5), (128, 4, 3), (32, 2, 5))
_CHUNK_TILINGS = ((64, 8, 5), (128, 8, 3), (128, 8, 5))
_THIN_TILINGS = (thin.Tiling(32, 256, 4, 4), thin.Tiling(16, 256, 2, 4), thin.Tiling(32, 64, 4, 6))

_LEAST_GAIN = 0.005
# Of the output's norm. Rounding in bfloat16 stays well below, and a fault lands far above.
_KERNEL_ERROR = 0.02
_MODEL_ERROR = 0.1


class Trial(NamedTuple):
    prepare: Callable[[GpuOps], Callable[[], Tensor]]
    error: float
    graphed: bool = True


def tune(ops: GpuOps, model: Transformer, cache: Tensor, lane: Lane, pass_tokens: int) -> GpuOps:
    """It overwrites the pool."""
    config, layer = model.config, cache[0].normal_()
    decodes = (_retile("decode", *tiling) for tiling in _DECODE_TILINGS)
    ops = choose(ops, decodes, _attention_trial(config, layer, 64, 1, 1100), lane)
    chunks = (_retile("chunk", *tiling) for tiling in _CHUNK_TILINGS)
    ops = choose(ops, chunks, _attention_trial(config, layer, 1, 2048, 1000), lane)
    for rows in dense_context.ROWS if config.head_dim % 8 == 0 else ():
        if 3 * rows <= 4 * pass_tokens:
            trial = _attention_trial(config, layer, 1, rows, sum(ops.dense.spans))
            ops = choose(ops, [_add_dense(rows)], trial._replace(graphed=False), lane)
    changes = [lambda ops: replace(ops, early=True)] if _is_hopper(cache.device) else []
    return choose(ops, [*changes, *_thin_products(config)], _step_trial(model, cache), lane)


def choose(ops: GpuOps, changes: Iterable[Change], trial: Trial, lane: Lane) -> GpuOps:
    """Tries the changes in turn, each on top of those that were kept."""
    run = trial.prepare(ops)
    expected, best_ms = run().float(), lane.time_ms(run, trial.graphed)
    for change in changes:
        changed = change(ops)
        try:
            run = trial.prepare(changed)
            error = float((run().float() - expected).norm() / expected.norm())
            if not error <= trial.error:
                log.warning("leaving out a kernel variant that is off by %.2g: %s", error, changed)
                continue
            ms = lane.time_ms(run, trial.graphed)
        except Exception as failure:  # what Triton and cuDNN raise has no common base class
            cause = first_line(failure)
            log.info("leaving out a kernel variant that cannot run here (%s): %s", cause, changed)
            continue
        log.debug("%.3f ms against %.3f for %s", ms, best_ms, changed)
        if ms < best_ms * (1 - _LEAST_GAIN):
            ops, best_ms = changed, ms
    return ops


def _retile(kind: str, keys: int, warps: int, stages: int) -> Change:
    def change(ops: GpuOps) -> GpuOps:
        tiling = getattr(ops, kind)._replace(keys=keys, warps=warps, stages=stages)
        return replace(ops, **{kind: tiling})

    return change


def _add_dense(rows: int) -> Change:
    return lambda ops: replace(ops, dense=ops.dense._replace(rows=(*ops.dense.rows, rows)))


def _thin_products(config: ModelConfig) -> Iterator[Change]:
    def use(shape: tuple[int, int, bool], tiling: thin.Tiling) -> Change:
        return lambda ops: replace(ops, products={**ops.products, shape: tiling})

    hidden, mlp = config.hidden_size, config.mlp_size
    shapes = [
        (2 * mlp, hidden, True),
        (hidden, mlp, False),
        (config.qkv_size, hidden, False),
        (hidden, config.heads * config.head_dim, False),
    ]
    for shape, tiling in itertools.product(shapes, _THIN_TILINGS):
        if shape[1] % tiling.inputs == 0:
            yield use(shape, tiling)


def _attention_trial(
    config: ModelConfig, layer: Tensor, sequences: int, rows: int, start: int
) -> Trial:
    """Attention over a layer of noise. In a small pool, blocks are read more than once."""
    blocks, block_tokens = layer.shape[:2]
    free, each = itertools.cycle(range(blocks)), -(-(start + rows) // block_tokens)
    tables = [list(itertools.islice(free, each)) for _ in range(sequences)]
    batch = Batch.of([Slice([0] * rows, start, table, None) for table in tables], block_tokens)
    queries = layer.new_empty(sequences * rows, config.heads, config.head_dim).normal_(std=2)

    def prepare(ops: GpuOps) -> Callable[[], Tensor]:
        plan, far = _upload(ops, batch, layer.device)
        return lambda: ops.attend(queries, layer, plan, far)

    return Trial(prepare, _KERNEL_ERROR)


def _step_trial(model: Transformer, cache: Tensor) -> Trial:
    """A whole step of a few decodes, in which no weight is still in L2 from the last run."""
    batch = Batch.of([Slice([1], 0, [0], None)] * 4, cache.shape[2])

    def prepare(ops: GpuOps) -> Callable[[], Tensor]:
        plan, _ = _upload(ops, batch, cache.device)
        return lambda: ops.forward(model, cache, plan)

    return Trial(prepare, _MODEL_ERROR)


def _upload(ops: GpuOps, batch: Batch, device: torch.device) -> tuple[Plan[Tensor], FarContexts]:
    plan, runs = ops.plan(batch)
    slots = [torch.from_numpy(dense_context.context_slots(batch, run)).to(device) for run in runs]
    return unpack(torch.from_numpy(pack(plan)).to(device), plan), list(
        zip(runs, slots, strict=True)
    )


def _is_hopper(device: torch.device) -> bool:
    """Or any later GPU."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
