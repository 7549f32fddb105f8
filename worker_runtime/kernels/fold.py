"""Joins attention over some of the keys with attention over others."""

import triton
import triton.language as tl
from torch import Tensor

from worker_runtime.kernels.attention import Attended


def fold(result: Attended, first_row: int, count: int, out: Tensor, log_sum_exp: Tensor) -> None:
    """Updates `count` rows of `result` with the first rows of what torch's attention returned.

    `out` is [rows, heads, head_dim], and `log_sum_exp` is [heads, rows], in natural logarithms.
    """
    rows, heads, head_dim = out.shape
    padded = (triton.next_power_of_2(heads), triton.next_power_of_2(head_dim))
    _fold[(count,)](*result, out, log_sum_exp, first_row, rows, heads, head_dim, *padded)


@triton.jit(do_not_specialize=["first_row", "other_rows"])
def _fold(
    out_ptr,
    log_mass_ptr,
    other_ptr,
    log_sum_exp_ptr,
    first_row,
    other_rows,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    inside = (head < HEADS) & (dims < HEAD_DIM)
    index = (first_row + row) * HEADS + head
    ours = tl.load(log_mass_ptr + index, head < HEADS, 0.0)
    theirs = tl.load(log_sum_exp_ptr + head * other_rows + row, head < HEADS, 0.0) * 1.44269504089
    out = tl.load(out_ptr + index * HEAD_DIM + dims, inside, 0.0)
    other = tl.load(other_ptr + (row * HEADS + head) * HEAD_DIM + dims, inside, 0.0)
    peak = tl.maximum(ours, theirs)
    our_mass, their_mass = tl.exp2(ours - peak), tl.exp2(theirs - peak)
    mass = our_mass + their_mass
    joined = (out.to(tl.float32) * our_mass + other.to(tl.float32) * their_mass) / mass
    tl.store(out_ptr + index * HEAD_DIM + dims, joined.to(out.dtype), inside)
    tl.debug_barrier()  # many threads read each mass, and one overwrites it
    tl.store(log_mass_ptr + index, peak + tl.log2(mass), head < HEADS)
