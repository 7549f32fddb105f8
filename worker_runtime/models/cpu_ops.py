"""Matrix products, norms and activations on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.models.transformer import Linear


def pack(weight: Tensor) -> Tensor:
    """BLAS packs weights anew in every call, which for a few rows costs as much as the product."""
    if weight.dtype != torch.float32 or not _has_onednn():
        return weight
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    return packed


class CpuOps:
    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if not linear.weight.is_mkldnn:
            return F.linear(x, *linear)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, *linear, "none", [], "")
        return product

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.linear(x, gate_up).chunk(2, dim=1)
        return F.silu(gate).mul_(up)

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x + residual
        if total.dtype != torch.float32:
            return F.rms_norm(total, weight.shape, weight, eps), total
        # On a CPU, rms_norm is a dozen operations and three temporaries of the input's size.
        length = torch.linalg.vector_norm(total, dim=1, keepdim=True)
        scale = torch.full_like(length, eps).addcmul_(length, length, value=1 / len(weight))
        return (total * scale.rsqrt_()).mul_(weight), total


def _has_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and hasattr(
        torch.ops.mkldnn, "_reorder_linear_weight"
    )
