"""Programmatic dependent launch: on Hopper a kernel can start up while the one before it runs.

A decode step is hundreds of kernels of a few microseconds, so the gaps between them add up.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launched(early: bool) -> dict[str, bool]:
    """The keywords for a kernel that begins with `await_inputs`."""
    return {"EARLY": early, "launch_pdl": early}


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    """Must come before the kernel touches any memory."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
