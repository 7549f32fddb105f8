"""The step loop. If the engine overlaps, the next step is launched before the last has ended."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from baton.v1 import worker_pb2 as pb
from baton.worker.connection import Send
from baton.worker.engine import Output, Work
from baton.worker.loop.bisection import checked, run_bisecting
from baton.worker.loop.epoch import Epoch
from baton.worker.loop.errors import require_device
from baton.worker.loop.launch_timer import LaunchTimer
from baton.worker.loop.planning import plan_step
from baton.worker.loop.reporting import report_step
from baton.worker.loop.step import Step
from baton.worker.loop.thread import ModelThread


class StepLoop:
    """Another thread waits for the device, so orders are applied while a step runs."""

    def __init__(self, epoch: Epoch, costs: pb.StepCosts, thread: ModelThread, send: Send) -> None:
        self._epoch = epoch
        self._steps = epoch.steps
        self._launch_timer = LaunchTimer(costs)
        self._thread = thread
        self._send = send

    def tick(self) -> float | None:
        """Does all that is due, and returns the seconds until more is. None: until a job comes."""
        epoch = self._epoch
        if updates := epoch.take_updates():
            self._send(pb.Report(updates=updates))
        if not epoch.engine.overlaps:
            # A step would take this thread, and whoever waits for the swap would wait for both.
            return None if epoch.swaps else self._run_next()
        while self._steps and self._steps[0].ended.is_set():
            if self._steps[0].failed and not self._steps[-1].ended.is_set():
                return None
            self._report_oldest()
        return None if len(self._steps) > 1 else self._launch_next()

    def _run_next(self) -> float | None:
        started_s = time.monotonic()
        step = plan_step(self._epoch, None)
        if step is None:
            return None
        self._steps.append(step)
        done, output, at_once = run_bisecting(self._epoch, step.work)
        step.started_s = started_s
        step.end(output if at_once else None)
        self._report(step, done, output)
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
            return None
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
        self._report(step, step.work, step.output)

    def _run_again(self, step: Step) -> None:
        if len(self._steps) > 1:
            self._steps.pop()  # it built on what failed, and is planned anew
        require_device(self._epoch.engine)
        work = [replace(item, fed_from=None) for item in step.work if item.sequence.live]
        done, output, _ = run_bisecting(self._epoch, work)
        step.ended_s = time.monotonic()
        self._report(step, done, output)

    def _report(self, step: Step, done: list[Work], output: Output) -> None:
        report = report_step(self._epoch, step, done, output)
        if report.ByteSize():
            self._send(report)
