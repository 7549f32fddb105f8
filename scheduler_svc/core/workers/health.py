"""Workers that join, leave, drain or stop making progress, and transfers that hang."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.messages import CachedBlocks, WorkerSpec
from scheduler_svc.core.placement.eligibility import decoders, for_prompt
from scheduler_svc.core.preemption.modes import try_move
from scheduler_svc.core.queueing import intake
from scheduler_svc.core.state.entities import Health, Worker
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.reasons import Note
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.workers.base import BaseWorker
from scheduler_svc.core.workers.engine import EngineWorker
from scheduler_svc.core.workers.stepped import SteppedWorker


@dataclass(slots=True)
class _Progress:
    outstanding_since_s: dict[object, float] = field(default_factory=dict)
    stalls: int = 0
    backoff_until_s: float = 0.0


class WorkerMonitor:
    def __init__(self, state: SchedulerState) -> None:
        self.workers: dict[Worker, BaseWorker] = {}  # each present worker, as its kind
        self._state = state
        self._progress: dict[Worker, _Progress] = {}
        self._drain_asked: dict[Worker, None] = {}
        self._checks_s: dict[Worker, float] = {}  # when each busy worker is checked, soonest first

    def join(self, spec: WorkerSpec, cached: CachedBlocks) -> Worker:
        state = self._state
        # A server does not say beforehand whether it will bring requests of its own.
        worker = (EngineWorker if spec.self_paced else SteppedWorker)(spec, state, cached)
        first = not state.fleet.sizes_known
        state.fleet.add(worker)
        state.queues.add_worker(worker)
        state.cache.order_drops(worker)
        self.workers[worker], self._progress[worker] = worker, _Progress()
        intake.worker_joined(state, first)
        return worker

    def leave(self, worker: Worker) -> None:
        state = self._state
        for request in list(worker.own):
            state.end(request, Outcome.CUT_OFF, f"{worker.name} was lost")
        self._evacuate(worker, f"{worker.name} was lost")
        for attempt in list(worker.attempts.values()):
            worker.close(attempt)
        state.fleet.remove(worker)
        state.queues.remove_worker(worker)
        state.cache.remove_worker(worker)
        state.next.forget(worker)
        self.workers.pop(worker).forget()
        del self._progress[worker]
        self._drain_asked.pop(worker, None)
        self._checks_s.pop(worker, None)

    def _evacuate(self, worker: Worker, why: str) -> None:
        state = self._state
        running = [attempt.request for attempt in (*worker.prefilling, *worker.decoding)]
        self._cancel_nominations(worker)
        state.cache.fail_copies(worker)
        for attempt in list(worker.attempts.values()):
            request = attempt.request
            if attempt.current and request.source:
                state.cancel_transfer(request, Note(why))
            elif attempt.current or request.source is attempt:
                state.requeue(request, Note(why))
        for request in running:  # any of them may be what killed the worker
            if not request.owner and request.state is not State.ENDED:
                state.count_death(request)
                if request.deaths >= tuning.FATAL_DEATHS:
                    died = f"{request.deaths} workers in a row died while running it"
                    state.end(request, Outcome.FAILED, f"{died}, with no progress between")

    def _cancel_nominations(self, worker: Worker) -> None:
        for request in list(worker.reservations):
            self._state.cancel_nomination(request)

    # Drains

    def drain(self, worker: Worker) -> None:
        self._drain_asked[worker] = None
        if worker.health is Health.HEALTHY:
            self._state.fleet.set_health(worker, Health.DRAINING)
            self._cancel_nominations(worker)
        self._state.next.replan()

    def move_off_draining(self) -> None:
        """Each sequence goes on decoding until another worker has room for it."""
        state = self._state
        for worker in state.fleet.draining:
            for attempt in sorted(worker.decoding, key=lambda attempt: attempt.request.rank()):
                if attempt.request.state is State.DECODING and state.next.can_evict([attempt]):
                    try_move(state, attempt, Note(f"{worker.name} is draining"))

    def report_drained(self) -> None:
        state = self._state
        for worker in self._drain_asked:
            if worker.drained:
                continue
            for attempt in list(worker.attempts.values()):
                unread = attempt.current and attempt.request.backpressured and not attempt.has_slot
                if unread and decoders(state.fleet, attempt.request, worker.spec.weights):
                    # Nobody knows when its client will read again.
                    state.requeue(attempt.request, Note(f"{worker.name} is draining"))
                    state.next.replan_later()
            if worker.health is Health.STALLED or not self._is_needed(worker):
                worker.drained = True
                state.next.plan.drained.append(worker)

    def _is_needed(self, worker: Worker) -> bool:
        """An answer that was dropped may have nowhere else to go on."""
        state = self._state
        return any(
            (worker.attempts, worker.reservations, worker.own, worker.offloads.saves)
        ) or any(
            request.state is State.QUEUED and worker in for_prompt(state.fleet, request).named
            for request in (*state.queues.recompute, *state.overdue.members)
        )

    # Stalls

    def watch(self, workers: Iterable[Worker]) -> float:
        """Has those that now have work checked in time. Returns when the next check is due."""
        state, checks_s = self._state, self._checks_s
        for worker in workers:
            if worker not in checks_s and (worker.attempts or worker.health is Health.STALLED):
                period_s = state.settings.stall_timeout_s / tuning.CHECKS_PER_STALL_TIMEOUT
                checks_s[worker] = state.now_s + period_s
        return next(iter(checks_s.values()), inf)

    def check(self) -> None:
        now_s, checks_s = self._state.now_s, self._checks_s
        due = list(takewhile(lambda worker: checks_s[worker] <= now_s, checks_s))
        for worker in due:
            del checks_s[worker]
            if worker.health is Health.STALLED:
                self._check_recovery(worker, self._progress[worker])
            else:
                self._check_progress(self.workers[worker], self._progress[worker])
        self.watch(due)

    def _check_progress(self, worker: BaseWorker, progress: _Progress) -> None:
        """A worker is stalled once any one thing has been outstanding for too long."""
        now_s, timeout_s = self._state.now_s, self._state.settings.stall_timeout_s
        known = progress.outstanding_since_s
        progress.outstanding_since_s = {
            each: known.get(each, now_s) for each in worker.outstanding()
        }
        waited_s = now_s - min(progress.outstanding_since_s.values(), default=now_s)
        if waited_s >= timeout_s + tuning.SLOW_STEP * worker.longest_batch_s():
            self._state.fleet.set_health(worker, Health.STALLED)
            backoff = min(2**progress.stalls, tuning.LONGEST_BACKOFF)
            progress.backoff_until_s = now_s + timeout_s * backoff
            progress.stalls += 1
            self._evacuate(worker, f"{worker.name} made no progress")

    def _check_recovery(self, worker: Worker, progress: _Progress) -> None:
        """It gets work again only after it has answered for all that it was given."""
        state = self._state
        if not (
            worker.attempts or worker.batches_in_flight or state.now_s < progress.backoff_until_s
        ):
            progress.outstanding_since_s.clear()
            state.fleet.set_health(
                worker, Health.DRAINING if worker in self._drain_asked else Health.HEALTHY
            )
            intake.worker_joined(state, first=False)
