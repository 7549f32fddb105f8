"""The step loop. If the engine overlaps, the next step is launched before the last has ended."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Output
from baton.worker.loop.bisection import checked, run_bisecting
from baton.worker.loop.epoch import Epoch
from baton.worker.loop.errors import require_device
from baton.worker.loop.launch_timer import LaunchTimer
from baton.worker.loop.planning import plan_step
from baton.worker.loop.reporting import Reporter
from baton.worker.loop.step import Step
from baton.worker.loop.thread import ModelThread

_GRAMMAR_POLL_S = 0.001


class StepLoop:
    """Another thread waits for the device, so orders are applied while a step runs."""

    def __init__(
        self, epoch: Epoch, costs: pb.StepCosts, thread: ModelThread, reporter: Reporter
    ) -> None:
        self._epoch = epoch
        self._steps = epoch.steps
        self._launch_timer = LaunchTimer(costs)
        self._thread = thread
        self._reporter = reporter

    def tick(self) -> float | None:
        """Does all that is due, and returns the seconds until more is. None: until a job comes."""
        epoch = self._epoch
        self._reporter.send_updates()
        if not epoch.engine.overlaps:
            return self._run_next()
        while self._steps and self._steps[0].ended.is_set():
            if self._steps[0].failed and not self._steps[-1].ended.is_set():
                return None
            self._report_oldest()
        wait_s = None if len(self._steps) > 1 else self._launch_next()
        self._reporter.before_step(self._steps[0] if self._steps else None)
        return wait_s

    def _run_next(self) -> float | None:
        started_s = time.monotonic()
        # A step would take this thread, and whoever waits for a swap would wait for both.
        step = None if self._epoch.swaps else plan_step(self._epoch, None)
        self._reporter.before_step(step)
        if step is None:
            return self._idle_s()
        self._steps.append(step)
        done, output, at_once = run_bisecting(self._epoch, step.work)
        step.started_s = started_s
        step.end(output if at_once else None)
        self._reporter.after_step(step, done, output)
        return 0.0

    def _launch_next(self) -> float | None:
        running = self._steps[0] if self._steps else None
        now_s = time.monotonic()
        if running:
            wait_s = self._launch_timer.wait_s(running, self._epoch.next_batch() is not None, now_s)
            if wait_s != 0:
                return wait_s
        step = plan_step(self._epoch, running)
        if step is None:
            return self._idle_s()
        step.started_s = now_s
        self._steps.append(step)
        try:
            wait = self._epoch.engine.launch(step.work) if step.work else partial(Output, [])
        except Exception:
            step.end(None)
        else:
            self._thread.wait_for(partial(self._await, step, wait))
            self._launch_timer.note_launch(step, time.monotonic() - now_s)
        return 0.0

    def _idle_s(self) -> float | None:
        return _GRAMMAR_POLL_S if self._epoch.unready else None

    @staticmethod
    def _await(step: Step, wait: Callable[[], Output]) -> None:
        output = None
        with contextlib.suppress(Exception):  # it is run again, and that finds the cause
            output = checked(wait(), len(step.token_indexes))
        step.end(output)

    def _report_oldest(self) -> None:
        step = self._steps[0]
        if step.output is None:
            self._run_again(step)
            return
        self._launch_timer.note_end(step)
        if len(self._steps) > 1:
            self._steps[1].started_s = max(self._steps[1].started_s, step.ended_s)
        self._reporter.after_step(step, step.work, step.output)

    def _run_again(self, step: Step) -> None:
        if len(self._steps) > 1:
            self._steps.pop()  # it built on what failed, and is planned anew
        require_device(self._epoch.engine)
        work = [
            replace(item, fed_from=None)
            for item in step.work
            if item.sequence.live and item.sequence.attempt not in step.dropped
        ]
        done, output, _ = run_bisecting(self._epoch, work)
        step.ended_s = time.monotonic()
        self._reporter.after_step(step, done, output)
