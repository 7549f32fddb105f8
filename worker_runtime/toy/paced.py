"""Makes the toy model's steps last as long as its costs say."""

import time

from baton.worker import Output, Work, shape_of
from worker_runtime.engine import PagedEngine


class PacedEngine(PagedEngine):
    """Steps that follow each other end one step's time apart, with all the work between counted in.

    Time spent idle is not counted in, so a wait for orders costs what it would on a real model.
    """

    _due_s: float | None = None  # when the last step should have ended

    def step(self, work: list[Work]) -> Output:
        now_s = time.perf_counter()
        duration_s = self._costs.step_ms(shape_of(work)) / 1000
        # It makes up for half a step at most, or a stall would be followed by a burst.
        began_s = now_s if self._due_s is None else max(self._due_s, now_s - duration_s / 2)
        output = super().step(work)
        self._due_s = began_s + duration_s
        time.sleep(max(0.0, self._due_s - time.perf_counter()))
        return output

    def idle(self) -> None:
        self._due_s = None
