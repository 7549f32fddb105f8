"""SwiGLU over the fused gate and up projections."""

import triton
import triton.language as tl
from torch import Tensor

from worker_runtime.kernels.early import await_inputs, launched

_TILE = 1024


def swiglu(gate_up: Tensor, early: bool = False) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _swiglu[(rows, triton.cdiv(size, _TILE))](gate_up, out, size, _TILE, **launched(early))
    return out


@triton.jit
def _swiglu(gate_up_ptr, out_ptr, SIZE: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    gate_at = gate_up_ptr + row * 2 * SIZE + columns
    gate = tl.load(gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_at + SIZE, inside, 0.0)
    out = gate * tl.sigmoid(gate) * up.to(tl.float32)
    tl.store(out_ptr + row * SIZE + columns, out.to(up.dtype), inside)
