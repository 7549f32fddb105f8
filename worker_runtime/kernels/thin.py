"""A matrix product of a few rows, which is one stream of the weights, with SwiGLU at its end."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from worker_runtime.kernels.early import await_inputs, launched

ROWS = 16


class Tiling(NamedTuple):
    outputs: int
    inputs: int  # must divide the weight's
    warps: int
    stages: int


def product(x: Tensor, weight: Tensor, gated: bool, tiling: Tiling, early: bool = False) -> Tensor:
    """`x @ weight.T` for at most ROWS rows. If `gated`, the SwiGLU of its two halves."""
    outputs, inputs = len(weight) // (1 + gated), weight.shape[1]
    out = x.new_empty(len(x), outputs)
    _thin_product[(triton.cdiv(outputs, tiling.outputs),)](
        x,
        weight,
        out,
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GATED=gated,
        TILE_ROWS=ROWS,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launched(early),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _thin_product(
    x_ptr,
    weight_ptr,
    out_ptr,
    rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
):
    await_inputs(EARLY)
    row, column = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_INPUTS)
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    x_at = x_ptr + row * INPUTS + column[None, :]
    # The last program may read a row twice, which spares every load a mask.
    weight_at = weight_ptr + tl.minimum(output, OUTPUTS - 1).to(tl.int64) * INPUTS + column[:, None]
    out = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    up = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        x = tl.load(x_at + first, row < rows, 0.0)
        out = tl.dot(x, tl.load(weight_at + first), out, input_precision="ieee")
        if GATED:
            up = tl.dot(
                x, tl.load(weight_at + OUTPUTS * INPUTS + first), up, input_precision="ieee"
            )
    if GATED:
        out = out * tl.sigmoid(out) * up
    inside = (row < rows) & (output < OUTPUTS)
    tl.store(out_ptr + row * OUTPUTS + output, out.to(out_ptr.dtype.element_ty), inside)
