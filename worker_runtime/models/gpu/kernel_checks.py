"""Checks Triton's kernels, their variants and their graphs against plain torch."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import replace

import torch
from triton.runtime.errors import OutOfResources

from worker_runtime.fast_paths import FastPath, FastPaths
from worker_runtime.kernels import sampling
from worker_runtime.models.batch import Batch
from worker_runtime.models.checks.agreement import compare
from worker_runtime.models.checks.verdict import CheckError, Outcome
from worker_runtime.models.gpu import sizes, variants
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.reference import Reference
from worker_runtime.models.gpu.runner import GpuRunner, Lane
from worker_runtime.models.native.transformer import Linear
from worker_runtime.models.plain import attention as plain_attention
from worker_runtime.models.plain.ops import PlainOps
from worker_runtime.models.sampling import plain as plain_sampling

log = logging.getLogger(__name__)

_ROWS = 3


class KernelChecks:
    """Each check yields the errors that it finds small enough, and raises CheckError otherwise."""

    def __init__(self, reference: Reference, lane: Lane, passed: FastPaths) -> None:
        self._reference = reference
        self._case, self._config = reference.case, reference.case.config
        self._lane = lane
        self._passed = passed
        plain = GpuOps.plain(self._config, reference.cache.itemsize, lane.sms)
        self._ops = replace(plain, early=FastPath.EARLY_LAUNCH in passed)

    def of(self, path: FastPath) -> Iterator[float]:
        if path is FastPath.TRITON:
            yield from self._plain_kernels()
        elif path is FastPath.GRAPHS:
            variants.require_decoding(self._case)
            yield from self._steps(self._ops, graphs=True)
        else:
            yield from self._variants(path)

    def together(self) -> Iterator[float]:
        """Those of the paths that passed whose working depends on the lane."""
        yield from self._steps(self._ops, FastPath.GRAPHS in self._passed)
        if FastPath.CUDNN in self._passed:
            yield from self._variants(FastPath.CUDNN)

    def _plain_kernels(self) -> Iterator[float]:
        config, ops, noise = self._config, self._ops, self._reference.noise
        x, residual = noise(_ROWS, config.hidden_size), noise(_ROWS, config.hidden_size)
        norm = (x, residual, noise(config.hidden_size), config.norm_eps)
        expected = torch.cat(PlainOps().add_norm(*norm))
        yield compare("the norm kernel", lambda: torch.cat(ops.add_norm(*norm)), expected)
        yield self._product("the SwiGLU kernel", ops, 2 * config.mlp_size, config.hidden_size, True)
        # Long enough to be split into parts and merged, beside ones that are not.
        far = min(1100, config.context_tokens)
        yield self._attention("attention of decodes", ops, (far, 1), (0, 1), (37, 1))
        chunk = min(sizes.pass_tokens(self._case), 70)
        yield self._attention("attention of chunks", ops, (far, 2), (0, chunk))
        yield from self._steps(ops, graphs=False)
        self._sampling()

    def _variants(self, path: FastPath) -> Iterator[float]:
        fitted = False
        for trial in variants.trials(path, self._config, self._case, self._reference.cache):
            for change in trial.changes:
                with contextlib.suppress(OutOfResources):  # tuning passes over it too
                    yield from self._variant(path, trial, change(self._ops))
                    fitted = True
        if not fitted:
            raise CheckError(Outcome.NOT_APPLICABLE, "no variant fits this GPU's shared memory")

    def _variant(self, path: FastPath, trial: variants.Trial, ops: GpuOps) -> Iterator[float]:
        if path is FastPath.EARLY_LAUNCH:
            yield from self._steps(ops, FastPath.GRAPHS in self._passed)
        elif path is FastPath.THIN_PRODUCTS:
            [(shape, tiling)] = ops.products.items()
            yield self._product(f"a product of {shape[0]} by {shape[1]} in {tiling}", ops, *shape)
        else:
            spans = [(trial.start, trial.rows)] * min(trial.sequences, 2)
            tiling_used = ops.decode if trial.rows == 1 else ops.chunk
            how = "with cuDNN" if path is FastPath.CUDNN else f"in {tiling_used}"
            yield self._attention(f"{trial.name} {how}", ops, *spans)

    def _steps(self, ops: GpuOps, graphs: bool) -> Iterator[float]:
        reference = self._reference
        log.info("warming up a runner")
        runner = GpuRunner(reference.model, reference.cache, self._case, ops, self._lane)
        if graphs:
            log.info("capturing graphs")
            runner.capture_graphs()
        yield from reference.compare_steps(runner)

    def _product(self, what: str, ops: GpuOps, outputs: int, inputs: int, gated: bool) -> float:
        noise = self._reference.noise
        given = (noise(_ROWS, inputs), Linear(noise(outputs, inputs).mul_(inputs**-0.5), None))
        ours, theirs = (each.gated if gated else each.linear for each in (ops, PlainOps()))
        return compare(what, functools.partial(ours, *given), theirs(*given))

    def _attention(self, what: str, ops: GpuOps, *spans: tuple[int, int]) -> float:
        reference, layer = self._reference, self._reference.cache[0]
        batch = Batch.of(reference.slices(*spans), layer.shape[1])
        queries = 2 * reference.noise(len(batch.slots), self._config.heads, self._config.head_dim)
        groups = plain_attention.make_groups(batch, layer)
        expected = plain_attention.attend(
            queries, layer.flatten(0, 1), groups, plain_attention.STANDARD
        )
        attend = functools.partial(ops.attend, queries, layer, *ops.upload(batch, layer.device))
        return compare(what, attend, expected)

    def _sampling(self) -> None:
        """Rows that are greedy, unfiltered, and hot enough for a lost top-k or top-p to show."""
        log.info("checking the sampling kernels")
        tensor = functools.partial(torch.tensor, device=self._reference.device)
        top_k = min(3, self._config.vocab_size - 1)
        settings = (
            tensor([0.0, 1.0, 50.0, 50.0]),
            tensor([0, 0, top_k, 0], dtype=torch.int32),
            tensor([1.0, 1.0, 1.0, 0.02]),
            tensor([1, -2, 3 << 40, 4]),
        )
        logits = self._reference.noise(4, self._config.vocab_size)
        for kind in (logits, logits.float()):  # penalized logits are float32
            ours, theirs = (
                each.pick(kind, *settings).tolist() for each in (sampling, plain_sampling)
            )
            if ours != theirs:
                raise CheckError(Outcome.WRONG, f"the sampling kernels pick {ours}, not {theirs}")
