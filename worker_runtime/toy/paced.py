"""Makes the toy model's steps last as long as its costs say."""

import time
from collections.abc import Callable

from baton.worker import Output, Work, shape_of
from worker_runtime.engine import PagedEngine


class PacedEngine(PagedEngine):
    """Like a device, it starts a step when that is launched and the one before has ended.

    So any time in which the worker has launched nothing is lost, as on a real model.
    """

    _free_at_s = 0.0

    def launch(self, work: list[Work]) -> Callable[[], Output]:
        duration_s = self._costs.step_ms(shape_of(work)) / 1000
        compute = super().launch(work)
        due_s = self._free_at_s = max(self._free_at_s, time.monotonic()) + duration_s

        def wait() -> Output:
            _sleep_until(due_s - duration_s / 2)  # so that a copy can come before or after a write
            output = compute()
            _sleep_until(due_s)
            return output

        return wait


def _sleep_until(at_s: float) -> None:
    if (left_s := at_s - time.monotonic()) > 0:
        time.sleep(left_s)
