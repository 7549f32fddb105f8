"""How near a fast path's results must be to plain torch's."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from worker_runtime.models.checks.verdict import CheckError, Outcome

log = logging.getLogger(__name__)

# For one kernel, as a share of a row's norm. Rounding stays well below, and a fault far above.
KERNEL_ERROR = {torch.float32: 0.002, torch.float16: 0.005, torch.bfloat16: 0.02}


def error_of(what: str, actual: Tensor, expected: Tensor, limit: float) -> float:
    """That of the worst row. Raises CheckError if it is above the limit, or NaN."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error <= limit:
        how = "NaN" if math.isnan(error) else f"off by {error:.1%}, where {limit:.1%} is allowed"
        raise CheckError(Outcome.WRONG, f"{what}: {how}")
    return error


def compare(what: str, compute: Callable[[], Tensor], expected: Tensor, kernels: int = 1) -> float:
    """Logs first, so that a hang or a crash has a name. Rounding adds up over several `kernels`."""
    log.debug("checking %s", what)
    return error_of(what, compute(), expected, kernels * KERNEL_ERROR[expected.dtype])


def describe(errors: list[float]) -> str:
    return f"within {max(errors):.2g} of plain torch"
