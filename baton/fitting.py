"""Fits the model of a step's time to measured steps."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.costs import StepCosts, StepShape

_Floats = NDArray[np.float64]

_MAX_KNEES = 24
_REWEIGHTINGS = 6
# A sample that is off by much more than this share has little say in the fit.
_NOISE = 0.05


def fit_costs(samples: Sequence[tuple[StepShape, float]]) -> StepCosts:
    """The non-negative costs that best predict `samples`, each a step and its milliseconds.

    Errors count relative to the step's time, and outliers hardly count. Samples with no finite,
    positive time are left out. A cost that the samples say nothing about is 0.
    """
    usable = [
        (*shape, ms)
        for shape, ms in samples
        if 1e-9 < ms < 1e15 and all(0 <= size < 1e30 for size in shape)
    ]
    if not usable:
        return StepCosts()
    table = np.array(usable, dtype=np.float64)
    # Once the knee of the roofline is chosen, the model is linear.
    counts = np.unique(table[:, 0] + table[:, 2])
    knees = counts[1 : -1 : math.ceil(len(counts) / _MAX_KNEES)]
    fits = [_fit_with_knee(table, knee) for knee in (math.inf, *knees)]
    # Rounding lets the single line, which comes first, win when a knee explains nothing more.
    best = min(fits, key=lambda costs: round(_loss(table, costs), 6))
    return StepCosts(*best.tolist())


def _terms(table: _Floats, small: NDArray[np.bool_]) -> _Floats:
    """A row for each sample and a column for each cost, scaled so that an exact fit gives 1."""
    decodes, context_tokens, chunk_tokens, pairs, ms = table.T
    tokens = decodes + chunk_tokens
    columns = [small, small * tokens, ~small, ~small * tokens, decodes, context_tokens, pairs]
    terms: _Floats = np.column_stack(columns) / ms[:, None]
    return terms


def _fit_with_knee(table: _Floats, knee: float) -> _Floats:
    terms = _terms(table, table[:, 0] + table[:, 2] <= knee)
    # A time that is far too short makes its row huge, so rows are also scaled down by that much.
    weights = np.minimum(1, table[:, 4] / np.median(table[:, 4]))
    for _ in range(_REWEIGHTINGS):
        costs = _non_negative_least_squares(terms * weights[:, None], weights)
        weights = 1 / np.hypot(1, _errors(terms, costs) / _NOISE) / np.maximum(1, terms @ costs)
    return costs


def _errors(terms: _Floats, costs: _Floats) -> _Floats:
    """Log ratios, so that twice too slow is as wrong as twice too fast."""
    errors: _Floats = np.log(np.maximum(terms @ costs, 1e-9))
    return errors


def _loss(table: _Floats, costs: _Floats) -> float:
    tokens = table[:, 0] + table[:, 2]
    small = costs[0] + costs[1] * tokens >= costs[2] + costs[3] * tokens
    return float(np.log1p((_errors(_terms(table, small), costs) / _NOISE) ** 2).mean())


def _non_negative_least_squares(matrix: _Floats, target: _Floats) -> _Floats:
    """Lawson and Hanson's active set method. Where several fits are exact, early columns win."""
    norms = np.maximum(np.linalg.norm(matrix, axis=0), 1e-100)
    matrix = matrix / norms
    solution = np.zeros(len(norms))
    for _ in range(6 * len(norms)):
        gains = np.where(solution > 0, 0, matrix.T @ (target - matrix @ solution)).round(9)
        if gains.max() <= 0:
            break
        active = solution > 0
        active[(gains > 0).argmax()] = True
        while active.any():
            trial = np.zeros(len(norms))
            trial[active] = np.linalg.lstsq(matrix[:, active], target, rcond=None)[0]
            negative = np.flatnonzero(trial < 0)
            if not negative.size:
                solution = trial
                break
            shares = solution[negative] / (solution[negative] - trial[negative])
            solution = np.maximum(solution + shares.min() * (trial - solution), 0)
            active[negative[shares.argmin()]] = False
    solution /= norms
    return solution
