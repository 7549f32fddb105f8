"""Matrix products, norms and activations on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.models.transformer import Linear


class CpuOps:
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if weight.dtype != torch.float32 or not _has_onednn():
            return lambda x: F.linear(x, weight, bias)
        # BLAS packs the weights anew in every call, which for a few rows costs as much as the
        # product. oneDNN lets that be done once.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: multiply(x, packed, bias, "none", [], "")

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, weight.shape, weight, eps), total

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate).mul_(up)


def _has_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and hasattr(
        torch.ops.mkldnn, "_reorder_linear_weight"
    )
