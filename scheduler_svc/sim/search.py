"""Questions that take several runs: how much load a cluster takes, and how many GPUs a load needs.

Both searches take it that more load, or fewer GPUs, never helps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.workload.rows import Run, TraceRow
from baton.workload.summary import Summary

_LEAST_OF_GUESS = 0.05
_MOST_OF_GUESS = 1000


@dataclass(frozen=True)
class Trial:
    rows: Sequence[TraceRow]
    prefill: int
    decode: int
    run: Run
    summary: Summary
    agents: int | None = None  # that were generated


def highest_rate(
    passes: Callable[[float], bool],
    guess_per_s: float,
    precision: float,
    first_step: float | None = None,
    max_runs: int = 64,
) -> float:
    """The highest rate that was seen to pass, with one at most `precision` times it that failed.

    Steps away from the guess grow until the outcome changes, and then the gap is bisected. A rough
    guess deserves a larger `first_step`. The result is 0 if rates far below the guess fail too.
    """
    low, high = 0.0, math.inf
    rate, step = guess_per_s, first_step or precision
    for _ in range(max_runs):
        low, high = (rate, high) if passes(rate) else (low, rate)
        if low and high < math.inf:
            if high / low <= precision * 1.001:
                break
            rate = (low * high) ** 0.5
        elif _LEAST_OF_GUESS <= rate / guess_per_s <= _MOST_OF_GUESS:
            rate, step = rate * step if low else rate / step, step**2
        else:
            break
    return low


@dataclass
class FleetSearch:
    """Finds the fewest workers, and their split, with which every class reaches `attainment`."""

    measure: Callable[[int, int], Trial]  # takes the prefill and the decode workers
    prefill_share: float  # of the work, which suggests the split to try first
    attainment: float
    least: int
    most: int

    def run(self, guess: int) -> Trial:
        """If even `most` workers fall short, returns their best attempt."""
        too_few, gpus = self.least - 1, min(max(guess, self.least), self.most)
        while not self._passes(best := self._best_split(gpus)):
            if gpus == self.most:
                return best
            too_few, gpus = gpus, min(2 * gpus, self.most)
        while gpus - too_few > 1:
            middle = (too_few + gpus) // 2
            if self._passes(trial := self._best_split(middle)):
                gpus, best = middle, trial
            else:
                too_few = middle
        return best

    def _best_split(self, gpus: int) -> Trial:
        """Moves workers from one role to the other for as long as that helps."""
        first = min(max(round(gpus * self.prefill_share), 1), gpus - 1)
        best = self.measure(first, gpus - first)
        for step in (max(1, gpus // 16), -max(1, gpus // 16)):
            while not self._passes(best) and 0 < (prefill := best.prefill + step) < gpus:
                trial = self.measure(prefill, gpus - prefill)
                if _merit(trial.summary) <= _merit(best.summary):
                    break
                best = trial
            if best.prefill != first:
                break
        return best

    def _passes(self, trial: Trial) -> bool:
        return trial.summary.sustains(self.attainment)


def _merit(summary: Summary) -> tuple[bool, float, float]:
    """Far from the targets every split may meet none, and then the quicker is the nearer."""
    return summary.sustains(0), summary.attainment or 0.0, -round(summary.all_done_s, 1)
