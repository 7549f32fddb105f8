"""Slack: how long a worker's next step may take before its decodes miss their TPOT targets."""

from dataclasses import dataclass
from math import inf

from baton.costs import StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.prediction.timing import Timing


@dataclass(slots=True)
class StepLimits:
    """The longest steps that some decodes can afford, in milliseconds."""

    next: float = inf  # one step, if all the later ones take `mean`
    utmost: float = inf  # one step, if the later ones go without chunks for a while
    mean: float = inf
    sure: float = inf  # one step, even if an answer ends with it

    def meet(self, other: "StepLimits") -> "StepLimits":
        return StepLimits(
            min(self.next, other.next),
            min(self.utmost, other.utmost),
            min(self.mean, other.mean),
            min(self.sure, other.sure),
        )


_NO_LIMIT = StepLimits()


class Slack:
    """Of the decodes in the step that a batch ordered now would join."""

    def __init__(
        self, timing: Timing, shape: StepShape, max_stall_ms: float, untargeted: float
    ) -> None:
        self.shape = shape
        self.plain_ms = timing.step_ms(shape) if shape.decodes else 0.0  # that step with no chunks
        self.by_urgency: dict[int, StepLimits] = {}
        self._timing = timing
        self._untargeted = untargeted  # the urgency of the most urgent decode that has no target
        # With no decodes, an urgent arrival still has to wait for the step.
        least_ms = 2 * self.plain_ms if shape.decodes else timing.full_batch_ms
        self._stall_ms = max(max_stall_ms, least_ms)
        self._speeds: dict[float, float] = {}

    def add(self, urgency: int, tpot_ms: float, due_ms: float, later_tokens: int) -> None:
        """Counts a decode whose next token is due this long after the step's start.

        A target is a mean, so a delay can be made up over the `later_tokens` that the answer is all
        but sure to have. Without this, each hand-off would stop all chunks for a while.
        """
        plain_ms = self.plain_ms
        if due_ms < plain_ms and (tpot_ms <= plain_ms or due_ms < -tuning.HOPELESS_LAG_MS):
            self._untargeted = min(self._untargeted, urgency)
            return
        next_ms = utmost_ms = due_ms
        if later_tokens > 0:
            next_ms = max(due_ms, (due_ms + later_tokens * tpot_ms) / (later_tokens + 1))
            utmost_ms = max(next_ms, due_ms + later_tokens * (tpot_ms - plain_ms))
        least = self.by_urgency.get(urgency)
        if least is None:
            self.by_urgency[urgency] = StepLimits(next_ms, utmost_ms, tpot_ms, due_ms)
            return
        # This runs for most decodes of most steps, and comparing is quicker than `min`.
        if next_ms < least.next:
            least.next = next_ms
        if utmost_ms < least.utmost:
            least.utmost = utmost_ms
        if tpot_ms < least.mean:
            least.mean = tpot_ms
        if due_ms < least.sure:
            least.sure = due_ms

    def limits(self, urgency: float) -> StepLimits:
        """For a prompt. Less urgent decodes have no say, and more urgent ones take no risk."""
        least = _NO_LIMIT
        for level, limits in self.by_urgency.items():
            if level < urgency:
                limits = StepLimits(limits.sure, limits.sure, limits.mean, limits.sure)
            if level <= urgency:
                least = limits if least is _NO_LIMIT else least.meet(limits)
        return least

    @property
    def tightest_target_ms(self) -> float:
        return min([limits.mean for limits in self.by_urgency.values()], default=inf)

    def steady_speed(self, urgency: float) -> float:
        """How fast a prompt can be prefilled for as long as it likes, where 1 is as if alone."""
        return self._speed(urgency, self.limits(urgency).mean)

    def burst_speed(self, urgency: float) -> float:
        """The same, for a few steps."""
        limits, steps = self.limits(urgency), tuning.BURST_STEPS
        return self._speed(urgency, (limits.utmost + (steps - 1) * limits.mean) / steps)

    def chunk_tokens(
        self, shape: StepShape, start: int, urgency: int, promoted: bool, burst: bool = False
    ) -> int:
        """How many tokens of a prompt, from `start`, may join a step that already has `shape`."""
        timing, limits, stall_ms = self._timing, self.limits(urgency), self._longest_ms(urgency)
        limit_ms = limits.utmost if burst else limits.next
        # Only a target can stop a prompt altogether, and not even that once it is promoted.
        moves = not shape.chunk_tokens and (promoted or limit_ms >= stall_ms)
        least = min(tuning.LEAST_CHUNK_TOKENS, timing.batch_tokens) if moves else 0
        return max(least, timing.largest_chunk(shape, start, min(limit_ms, stall_ms)))

    def _longest_ms(self, urgency: float) -> float:
        """The limit that holds with or without targets."""
        doubled = self._untargeted < inf and self._untargeted <= urgency
        return 2 * self.plain_ms if doubled else self._stall_ms

    def _speed(self, urgency: float, step_ms: float) -> float:
        if not self.shape.decodes:
            return 1.0
        step_ms = min(self._longest_ms(urgency), step_ms)
        if step_ms not in self._speeds:
            tokens = max(1, self._timing.largest_chunk(self.shape, 0, step_ms))
            taken_ms = self._timing.step_ms(self.shape.with_chunk(0, tokens))
            self._speeds[step_ms] = self._timing.prefill_ms(0, tokens) / taken_ms
        return self._speeds[step_ms]


@dataclass(slots=True)
class SlackCache:
    """Measuring slack walks over a worker's decodes."""

    slack: Slack | None = None
    stale: bool = True
    measured_s: float = 0.0
