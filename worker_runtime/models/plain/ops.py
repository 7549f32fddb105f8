"""Matrix products, norms and activations in torch's own operations. `pack` is for a CPU."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from worker_runtime.models.checks.agreement import compare, describe
from worker_runtime.models.checks.verdict import CheckError, Outcome
from worker_runtime.models.native.transformer import Linear

_HALF_EXPONENT = 15  # float16 holds less than 2**16
_HALF_UNDERFLOW = 2.0**-25  # the most that it loses of a number that is too small for it
_CHECKED_AT_ONCE = 2**18  # numbers; copies of a whole output layer would take gigabytes


class Halved(NamedTuple):
    """A float32 matrix that is `scale` times one in float16. Its products are still in float32."""

    packed: torch.ScriptObject
    scale: float


def pack(weight: Tensor) -> Tensor | Halved:
    """BLAS packs weights anew in every call, which for a few rows costs as much as the product."""
    if weight.dtype != torch.float32 or not _is_x86():
        return weight
    if halved := _halve(weight):
        return halved
    if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return weight
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    return packed


def check_packing(dtype: torch.dtype) -> str:
    """Compares both packed forms with plain torch, in milliseconds. Raises CheckError."""
    if dtype != torch.float32 or not _is_x86():
        raise CheckError(Outcome.NOT_APPLICABLE, "it is for float32 on x86")
    x, weight = torch.randn(2, 48, 80, generator=torch.Generator().manual_seed(0))

    def error(bits: int, weight: Tensor) -> float:
        packed, what = Linear(pack(weight), None), f"a product with weights of {bits} bits"
        return compare(what, lambda: PlainOps().linear(x, packed), F.linear(x, weight))

    return describe([error(16, weight.half().float()), error(32, weight)])


def _halve(weight: Tensor) -> Halved | None:
    """A decode step mostly reads weights, and most checkpoints have only 16 bits for each."""
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if not (has_fbgemm and hasattr(torch.ops.quantized, "linear_prepack_fp16")):
        return None
    least, most = weight.aminmax()
    scale = 2.0 ** (math.frexp(max(-least.item(), most.item()))[1] - _HALF_EXPONENT)
    for part in torch.split(weight.flatten(), _CHECKED_AT_ONCE):
        scaled = part / scale
        if not scaled.half().float().sub_(scaled).abs_().max() <= _HALF_UNDERFLOW:
            return None
    return Halved(torch.ops.quantized.linear_prepack_fp16(weight / scale, None), scale)


class PlainOps:
    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        weight, bias = linear
        if isinstance(weight, Halved):
            unscaled: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, weight.packed)
            unscaled.mul_(weight.scale)
            return unscaled if bias is None else unscaled.add_(bias)
        if not weight.is_mkldnn:
            return F.linear(x, weight, bias)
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


def _is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
