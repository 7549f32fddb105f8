"""The modelled step loop. The next step is launched shortly before the running one ends."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from baton.decode_runs import REPORT_INTERVAL_MS, ReportBatcher
from baton.profile import Profile
from baton.workload.rows import StepMark
from scheduler_svc.core.messages import Report, WorkerSpec
from scheduler_svc.core.state.plan import Order
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.worker.copies import Copier, Job
from scheduler_svc.sim.worker.epoch import Epoch
from scheduler_svc.sim.worker.memory import Memory
from scheduler_svc.sim.worker.planning import launch_step
from scheduler_svc.sim.worker.reporting import Reporter
from scheduler_svc.sim.worker.step import ModelledStep

# How long before a step's end the real loop's LaunchTimer launches the next.
_MARGIN_S = 0.002
_MARGIN_SHARE = 1 / 3


class LoopSettings(NamedTuple):
    report_interval_ms: float | None = REPORT_INTERVAL_MS  # None: it cannot send runs
    overlap: bool = True  # or a step takes the thread, and orders and swaps come between steps


DEFAULT_LOOP = LoopSettings()


class SimulatedWorker:
    def __init__(
        self,
        spec: WorkerSpec,
        profile: Profile,
        clock: Clock,
        loop: LoopSettings = DEFAULT_LOOP,
        report_steps: int = 1,
    ) -> None:
        """`report_steps` is the most steps that the scheduler allows in one report."""
        self.spec = spec
        self.marks: list[StepMark] = []
        self.send: Callable[[Report], None] | None = None  # None while it is not attached
        self.on_poison: Callable[[], None] = lambda: None
        self.transfer_result: Callable[[], str] = lambda: "ok"  # or "fail", or "hang"
        self.frozen = False
        self._memory = Memory(spec)
        self.pool, self.host = self._memory.pool, self._memory.host
        self.copier = Copier(spec, self._memory, profile, clock, lambda: self.transfer_result())
        self._clock = clock
        self._costs = profile.costs
        self._loop = loop
        self._report_steps = report_steps
        self._jobs: deque[Job] = deque()
        self._open_epoch()

    def receive(self, orders: Sequence[Order]) -> None:
        self._run_job(partial(self._epoch.apply, orders))

    def detach(self) -> None:
        """The stream is lost. It drops its sequences and keeps its cache."""
        self.send = None
        self._jobs.clear()
        self._epoch.close()
        self._open_epoch()

    def lose_memory(self) -> None:
        self.pool.evict(len(self.pool.cache))
        self.host.clear()

    def wake(self) -> None:
        """Does all that is due."""
        steps = self._epoch.steps
        if self.send is None or (steps and not self._loop.overlap):
            return
        if not self.frozen:
            while self._jobs:
                self._jobs.popleft()()
            self._reporter.send_updates()
            self._launch_next()
        self._reporter.before_step(steps[0] if steps else None)

    def _open_epoch(self) -> None:
        batcher = None
        if self._loop.report_interval_ms is not None:
            batcher = ReportBatcher(self._loop.report_interval_ms / 1e3, self._report_steps)
        self._epoch = Epoch(self.spec, self._memory, self.copier, self._clock, self._post)
        self.cache_copies = self._epoch.cache_copies
        self._reporter = Reporter(self._epoch, batcher, self._clock, self._send)

    def _send(self, report: Report) -> None:
        assert self.send
        self.send(report)

    def _post(self, job: Job) -> None:
        self._clock.at(self._clock.now_s, partial(self._run_job, job), work=True)

    def _run_job(self, job: Job) -> None:
        self._jobs.append(job)
        self.wake()

    def _launch_next(self) -> None:
        epoch = self._epoch
        if epoch.steps:
            running = epoch.steps[0]
            if len(epoch.steps) == 1 and self._clock.now_s >= running.launch_next_s:
                launch_step(epoch, running)
        elif (self._loop.overlap or not epoch.swaps) and (step := launch_step(epoch, None)):
            self._start(step)

    def _start(self, step: ModelledStep) -> None:
        clock = self._clock
        end_s = now_s = clock.now_s
        if step.decodes or step.chunks:
            step.duration_ms = self._costs.step_ms(step.shape)
            end_s += step.duration_ms / 1e3
            kv_share = self.pool.used / self.spec.kv_blocks
            decodes, _, chunk_tokens, _ = step.shape
            self.marks.append(StepMark(now_s, end_s, decodes, chunk_tokens, kv_share))
        if step.chunks and any(sequence.client.poison for sequence in step.chunks):
            clock.at(now_s, partial(self._crash, step), work=True)
            return
        if self._loop.overlap:
            step.launch_next_s = end_s - min(_MARGIN_S, (end_s - now_s) * _MARGIN_SHARE)
            clock.at(step.launch_next_s, self.wake, work=True)
        clock.at(end_s, partial(self._finish, step), work=True)

    def _crash(self, step: ModelledStep) -> None:
        if step in self._epoch.steps:
            self.on_poison()

    def _finish(self, step: ModelledStep) -> None:
        steps = self._epoch.steps
        if step in steps:  # or its epoch has ended
            self._reporter.after_step()
            if steps:
                self._start(steps[0])
            self.wake()
