"""The kernels' variants that each fast path offers, and the step on which to try them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from worker_runtime.fast_paths import FastPath
from worker_runtime.kernels import thin
from worker_runtime.models.checkpoint.config import ModelConfig
from worker_runtime.models.checks.verdict import CheckError, Outcome
from worker_runtime.models.gpu import dense_context
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.sizes import pass_tokens
from worker_runtime.settings import ModelSettings, Phase

Change = Callable[[GpuOps], GpuOps]

PATHS = (FastPath.TILINGS, FastPath.CUDNN, FastPath.EARLY_LAUNCH, FastPath.THIN_PRODUCTS)

# Keys, warps and stages. The block table's load takes stages too, so 5 buffers the keys twice.
_DECODE_TILINGS = ((64, 4, 5), (128, 4, 3), (32, 2, 5))
_CHUNK_TILINGS = ((64, 8, 5), (128, 8, 3), (128, 8, 5))
_THIN_TILINGS = (thin.Tiling(32, 256, 4, 4), thin.Tiling(16, 256, 2, 4), thin.Tiling(32, 64, 4, 6))


class Trial(NamedTuple):
    """Changes that compete on one step: so many sequences, each with `rows` from `start`."""

    name: str
    changes: list[Change]
    sequences: int
    start: int
    rows: int

    @property
    def phase(self) -> Phase:
        return Phase.DECODE if self.rows == 1 else Phase.PREFILL


def require_decoding(settings: ModelSettings) -> None:
    """Raises CheckError for a worker that has no use for graphs."""
    if Phase.DECODE not in settings.phases:
        raise CheckError(Outcome.NOT_APPLICABLE, "this worker does not decode")


def trials(
    path: FastPath, config: ModelConfig, settings: ModelSettings, cache: torch.Tensor
) -> list[Trial]:
    """Raises CheckError if the path has nothing to offer this worker."""
    if cache.itemsize != 2:
        raise CheckError(Outcome.NOT_APPLICABLE, "it is for float16 and bfloat16")
    if path is FastPath.EARLY_LAUNCH and torch.cuda.get_device_capability(cache.device) < (9, 0):
        raise CheckError(Outcome.NOT_APPLICABLE, "it needs compute capability 9.0")
    offered = [trial for trial in _trials(path, config, settings) if trial.changes]
    if not offered:
        raise CheckError(Outcome.NOT_APPLICABLE, "it has no variant for these sizes")
    if not (wanted := [trial for trial in offered if trial.phase in settings.phases]):
        raise CheckError(Outcome.NOT_APPLICABLE, "it is for a phase that this worker does not run")
    return wanted


def _trials(path: FastPath, config: ModelConfig, settings: ModelSettings) -> Iterator[Trial]:
    start, few = min(1100, config.context_tokens - 1), min(4, settings.max_sequences)
    if path is FastPath.TILINGS:
        decodes = [_retile("decode", *tiling) for tiling in _DECODE_TILINGS]
        yield Trial("attention of decodes", decodes, min(64, settings.max_sequences), start, 1)
        chunks = [_retile("chunk", *tiling) for tiling in _CHUNK_TILINGS]
        yield Trial("attention of a chunk", chunks, 1, start, min(2048, pass_tokens(settings)))
    elif path is FastPath.CUDNN:
        spans = dense_context.SPANS
        suits = config.head_dim % 8 == 0 and config.head_dim <= 128
        for rows in dense_context.ROWS if suits and config.context_tokens > spans[-1] else ():
            if 3 * rows <= 4 * pass_tokens(settings):
                yield Trial(f"attention of {rows} rows", [_add_dense(rows)], 1, sum(spans), rows)
    elif path is FastPath.EARLY_LAUNCH:
        yield Trial("a step", [lambda ops: replace(ops, early=True)], few, 0, 1)
    else:
        yield Trial("a step", list(_thin_products(config)), few, 0, 1)


def _retile(kind: str, keys: int, warps: int, stages: int) -> Change:
    def change(ops: GpuOps) -> GpuOps:
        tiling = getattr(ops, kind)._replace(keys=keys, warps=warps, stages=stages)
        return replace(ops, **{kind: tiling})

    return change


def _add_dense(rows: int) -> Change:
    def change(ops: GpuOps) -> GpuOps:
        dense = ops.dense._replace(rows=(*ops.dense.rows, rows), spans=dense_context.SPANS)
        return replace(ops, dense=dense)

    return change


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
    for shape, tiling in itertools.product(dict.fromkeys(shapes), _THIN_TILINGS):
        if shape[1] % tiling.inputs == 0:
            yield use(shape, tiling)
