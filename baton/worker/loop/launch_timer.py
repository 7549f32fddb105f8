"""When to launch the step after the one that is running.

As late as keeps the device busy: until then, an urgent order can still get into that step.
"""

from collections import deque

from baton.costs import StepCosts
from baton.v1 import worker_pb2 as pb
from baton.worker.loop.step import Step

_MARGIN_S = 0.002  # for a timer that fires late
_MARGIN_SHARE = 1 / 3  # of a short step
_REMEMBERED_STEPS = 8
_SMOOTHING = 0.2


class LaunchTimer:
    """Steps with and without chunks are learned apart, and both lists are indexed by that."""

    def __init__(self, stated: pb.StepCosts) -> None:
        self._costs = StepCosts(**{field.name: ms for field, ms in stated.ListFields()})
        self._ratios = [deque([1.0], _REMEMBERED_STEPS) for _ in range(2)]  # real to stated time
        self._launch_s = [0.0, 0.0]

    def note_launch(self, step: Step, took_s: float) -> None:
        kind = bool(step.chunks)
        self._launch_s[kind] += _SMOOTHING * (took_s - self._launch_s[kind])

    def note_end(self, step: Step) -> None:
        if stated_ms := self._costs.step_ms(step.shape):
            taken_ms = (step.ended_s - step.started_s) * 1000
            self._ratios[bool(step.chunks)].append(taken_ms / stated_ms)

    def wait_s(self, running: Step, with_chunks: bool, now_s: float) -> float | None:
        """How long to wait before launching the next step. None: until this one has ended."""
        # The least, since launching early costs less than launching late.
        ratio = min(self._ratios[bool(running.chunks)])
        step_s = self._costs.step_ms(running.shape) / 1000 * ratio
        left_s, launch_s = running.started_s + step_s - now_s, self._launch_s[with_chunks]
        if left_s < launch_s and running.has_first_token:
            return None  # the token would have to wait for the launch
        return max(0.0, left_s - 2 * launch_s - min(_MARGIN_S, step_s * _MARGIN_SHARE))
