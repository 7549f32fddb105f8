"""The arithmetic of a forward pass on a GPU, in one choice of the kernels' variants."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from worker_runtime.kernels import activation, attention, norm, thin
from worker_runtime.kernels.rope import rotate_and_store
from worker_runtime.models.batch import Batch, Ints
from worker_runtime.models.checkpoint.config import HeadShape
from worker_runtime.models.gpu.dense_context import DenseContext, context_slots
from worker_runtime.models.gpu.plan import Geometry, Plan, Run, make_plan, pack, unpack
from worker_runtime.models.native import rope
from worker_runtime.models.native.transformer import Linear, Transformer
from worker_runtime.models.plain.attention import STANDARD, Scoring

# The runs whose far context is attended to densely, each with the slots of that context.
FarContexts = Sequence[tuple[Run, Tensor]]

# Programs for each SM that splitting a context aims at.
_DECODE_PROGRAMS = 8
_CHUNK_PROGRAMS = 2


@dataclass(frozen=True)
class GpuOps:
    geometry: Geometry
    decode: attention.Tiling
    chunk: attention.Tiling
    early: bool = False  # see `kernels.early`
    # By the weight's shape and whether it is gated. Other products go to cuBLAS.
    products: Mapping[tuple[int, int, bool], thin.Tiling] = field(default_factory=dict)
    dense: DenseContext = field(default_factory=DenseContext)

    @classmethod
    def plain(cls, config: HeadShape, itemsize: int, sms: int) -> "GpuOps":
        """The variants that suit any GPU and shape. `tuning` looks for faster ones."""
        group = config.heads // config.kv_heads
        queries = max(attention.LEAST_DOT, triton.next_power_of_2(group))
        decode, chunk = attention.Tiling(queries, 64, 4, 3), attention.Tiling(128, 64, 8, 3)
        if itemsize > 2 or config.head_dim > 128:  # tiles must be small to fit in shared memory
            decode, chunk = attention.Tiling(queries, 32, 4, 2), attention.Tiling(32, 32, 4, 2)
        spare = [max(1, sms * n // config.kv_heads) for n in (_DECODE_PROGRAMS, _CHUNK_PROGRAMS)]
        return cls(Geometry(group, chunk.queries, *spare), decode, chunk)

    def plan(self, batch: Batch) -> tuple[Plan[Ints], list[Run]]:
        """Also returns the runs with a far context."""
        runs = list(self.dense.runs(batch))
        return make_plan(batch, runs, self.geometry), [run for run in runs if run.begin]

    def upload(self, batch: Batch, device: torch.device) -> tuple[Plan[Tensor], FarContexts]:
        """For start-up, which can wait for the copies."""
        plan, runs = self.plan(batch)
        far = [(run, torch.from_numpy(context_slots(batch, run)).to(device)) for run in runs]
        return unpack(torch.from_numpy(pack(plan)).to(device), plan), far

    def forward(
        self,
        model: Transformer,
        cache: Tensor,
        plan: Plan[Tensor],
        far: FarContexts = (),
        rows: Tensor | None = None,
    ) -> Tensor:
        cos, sin = rope.rotation(model.frequencies, plan.positions)
        eps, layers = model.config.norm_eps, cache.unbind()

        def attend(layer: int, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
            kv = layers[layer]
            queries = rotate_and_store(qkv, qk_norm, eps, cos, sin, plan.slots, kv, self.early)
            return self.attend(queries, kv, plan, far).flatten(1)

        return model.forward(plan.token_ids, self, attend, rows)

    def attend(
        self,
        queries: Tensor,
        kv: Tensor,
        plan: Plan[Tensor],
        far: FarContexts,
        scoring: Scoring = STANDARD,
    ) -> Tensor:
        """Only the standard scoring can have `far` contexts."""
        result = attention.Attended.like(queries)
        scale, window, softcap, sinks = scoring
        for parts, merges, tiling, decodes in (
            (plan.decode_parts, plan.decode_merges, self.decode, True),
            (plan.chunk_parts, plan.chunk_merges, self.chunk, False),
        ):
            if len(parts):
                attention.attend(
                    queries, kv, plan.tables, parts, merges, result, tiling, decodes, self.early,
                    scale=scale, window=window, softcap=softcap,
                )  # fmt: skip
        for run, slots in far:
            self.dense.fold_into(result, queries, kv, run, slots)
        if sinks is not None:  # the keys keep their share of the mass
            result.out.mul_((result.log_mass * math.log(2) - sinks).sigmoid()[:, :, None])
        return result.out

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if tiling := self._thin(x, linear, gated=False):
            return thin.product(x, linear.weight, False, tiling, self.early)
        return F.linear(x, *linear)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        if tiling := self._thin(x, gate_up, gated=True):
            return thin.product(x, gate_up.weight, True, tiling, self.early)
        return activation.swiglu(F.linear(x, *gate_up), self.early)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return norm.add_norm(x, residual, weight, eps, self.early)

    def _thin(self, x: Tensor, linear: Linear, gated: bool) -> thin.Tiling | None:
        if len(x) > thin.ROWS or linear.bias is not None:
            return None
        outputs, inputs = linear.weight.shape
        return self.products.get((outputs, inputs, gated))
