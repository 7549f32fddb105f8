"""Questions that take several runs: how much load a cluster takes, and how many GPUs a load needs.

Both searches take it that more load, or fewer GPUs, never helps.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.costs import StepCosts
from baton.workload.results import Point
from baton.workload.rows import Run, TraceRow
from baton.workload.summary import Summary

# Rates are tried from this many times below the first guess to as many times above it.
_RANGE = 64.0
_FIRST_STEP = 1.4
_PRECISION = 1.02
_ROUGH_PRECISION = 1.25


@dataclass(frozen=True)
class Trial:
    rows: Sequence[TraceRow]
    prefill: int
    decode: int
    run: Run
    summary: Summary


def work_s(rows: Sequence[TraceRow], costs: StepCosts) -> tuple[float, float]:
    """GPU time for all prefill and all decode, in full batches and with no cache."""
    token_ms = max(costs.compute_token_ms, costs.memory_token_ms)
    fixed_ms = max(costs.compute_ms, costs.memory_ms)
    prefill_ms = decode_ms = 0.0
    for row in rows:
        prompt, answer = row.input_length, min(row.output_length, row.max_tokens or math.inf)
        prefill_ms += prompt * (token_ms + fixed_ms / 2048 + costs.pair_ms * prompt / 2)
        context_ms = costs.context_token_ms * (prompt + answer / 2)
        decode_ms += answer * (token_ms + fixed_ms / 256 + costs.decode_ms + context_ms)
    return prefill_ms / 1e3, decode_ms / 1e3


@dataclass
class RateSearch:
    """Closes in on the highest rate at which every class reaches `attainment`."""

    measure: Callable[[float], Trial]
    guess_per_s: float
    attainment: float
    curve: list[Point] = field(default_factory=list)
    passed_per_s: float = 0.0
    failed_per_s: float = math.inf
    best: Trial | None = None  # at `passed_per_s` or, while none has passed, at `failed_per_s`

    def run(self) -> None:
        while rate := self._next_rate(_PRECISION):
            self._try(rate)

    def sketch(self, runs: int) -> None:
        """Finds that rate roughly, and spends the other runs on both sides of it."""
        while len(self.curve) < runs:
            rate = self._next_rate(_ROUGH_PRECISION)
            if rate is None:
                lowest, highest = self.curve[0].rate_per_s, self.curve[-1].rate_per_s
                rate = highest * _FIRST_STEP if len(self.curve) % 2 else lowest / _FIRST_STEP
            self._try(rate)

    def _try(self, rate: float) -> None:
        trial = self.measure(rate)
        bisect.insort(self.curve, Point(rate, trial.summary), key=lambda point: point.rate_per_s)
        if not self.passed_per_s < rate < self.failed_per_s:
            return
        if trial.summary.sustains(self.attainment):
            self.passed_per_s, self.best = rate, trial
        else:
            self.failed_per_s = rate
            self.best = self.best if self.passed_per_s else trial

    def _next_rate(self, precision: float) -> float | None:
        low, high = self.passed_per_s, self.failed_per_s
        if not self.curve:
            return self.guess_per_s
        if low and high < math.inf:
            return math.sqrt(low * high) if high / low > precision else None
        step = _FIRST_STEP ** len(self.curve)
        if low:
            most = self.guess_per_s * _RANGE
            return min(low * step, most) if low < most else None
        least = self.guess_per_s / _RANGE
        return max(high / step, least) if high > least else None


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
