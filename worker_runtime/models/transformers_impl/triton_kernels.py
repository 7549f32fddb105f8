"""Baton's Triton attention and sampling, for a transformers model."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from worker_runtime.kernels import sampling
from worker_runtime.models.batch import Batch
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.plan import Plan, make_plan, pack, unpack
from worker_runtime.models.plain.attention import Scoring
from worker_runtime.models.staging import Staging
from worker_runtime.models.transformers_impl.trace import Layer


class TritonKernels:
    def __init__(self, pool: Tensor, sms: int) -> None:
        self._pool = pool
        self._sms = sms

    def prepare(
        self, batch: Batch, staging: Staging
    ) -> Callable[[Tensor, Tensor, Scoring], Tensor]:
        *_, kv_heads, head_dim = self._pool.shape

        @cache
        def planned(heads: int, window: int | None) -> tuple[GpuOps, Plan[Tensor]]:
            layer = Layer(heads, kv_heads, head_dim, Scoring())
            ops = GpuOps.plain(layer, self._pool.itemsize, self._sms)
            plan = make_plan(batch, list(ops.dense.runs(batch)), ops.geometry, window)
            return ops, unpack(staging.upload(pack(plan)), plan)

        def attend(queries: Tensor, kv: Tensor, scoring: Scoring) -> Tensor:
            ops, plan = planned(queries.shape[1], scoring.window)
            return ops.attend(queries, kv, plan, (), scoring)

        return attend

    def pick(self, *arguments: Tensor) -> Tensor:
        return sampling.pick(*arguments)
