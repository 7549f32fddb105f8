"""The residual addition and the RMS norm that follows it, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worker_runtime.kernels.early import await_inputs, launched


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, early: bool = False
) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual`, and that sum."""
    rows, size = x.shape
    normed, total = torch.empty_like(x), torch.empty_like(x)
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 16)
    _add_norm[(rows,)](
        x, residual, weight, normed, total, eps, size, padded, num_warps=warps, **launched(early)
    )
    return normed, total


@triton.jit
def _add_norm(
    x_ptr,
    residual_ptr,
    weight_ptr,
    normed_ptr,
    total_ptr,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
):
    await_inputs(EARLY)
    columns = tl.arange(0, PADDED)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(x_ptr + at, inside, 0.0)
    residual = tl.load(residual_ptr + at, inside, 0.0)
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    total = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
    tl.store(total_ptr + at, total, inside)
    wide = total.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + EPS) * weight
    tl.store(normed_ptr + at, normed.to(x.dtype), inside)
