"""The core's one entrance. Tell it what happened, then ask it for a plan."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.batching import grants
from scheduler_svc.core.batching.decode_throttle import DecodeThrottle
from scheduler_svc.core.messages import CachedBlocks, Feature, OwnEvent, Report, WorkerSpec
from scheduler_svc.core.placement.load import Load, load_at
from scheduler_svc.core.placement.scores import load_scores
from scheduler_svc.core.policies import Policy, load_policy
from scheduler_svc.core.preemption import modes, quota
from scheduler_svc.core.queueing import intake
from scheduler_svc.core.queueing.dispatch import Dispatcher
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.lifecycle import WAITING, State
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.core.state.reasons import Cause, Wait
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.tiers import saves
from scheduler_svc.core.workers.engine import EngineWorker
from scheduler_svc.core.workers.health import WorkerMonitor


def check_plugins(settings: CoreSettings) -> None:
    """Raises the SettingError that making a Scheduler would."""
    load_policy(settings)
    load_scores(settings)


class Scheduler:
    """Schedules one model. Times are seconds on any clock that never goes back.

    Events only update the state. Any number of them may precede a call of `plan`. An event about
    a request that has ended, or a worker that has left, is ignored.
    """

    def __init__(
        self,
        settings: CoreSettings,
        attempt_ids: Iterator[int] | None = None,
        policy: Policy | None = None,
    ) -> None:
        """Raises SettingError for a policy or a score that cannot be loaded."""
        self.state = SchedulerState(settings, load_scores(settings), attempt_ids or count(1))
        self._policy = policy or load_policy(settings)
        self._dispatcher = Dispatcher(self.state, self._policy)
        self._monitor = WorkerMonitor(self.state)
        self._throttle = DecodeThrottle(self.state)
        self._dispatched_s = 0.0
        self._wake_at_s = inf

    def submit(self, request: Request, now_s: float) -> None:
        """A request that is refused appears among the next plan's `ended`, like any other."""
        intake.submit(self._at(now_s), self._policy, request)

    def end(self, request: Request, outcome: Outcome, now_s: float, detail: str = "") -> None:
        """Ends a request from outside: a cancel, a deadline or a stop string."""
        if request.state is not State.ENDED:
            self._at(now_s).end(request, outcome, detail)

    def set_priority(self, request: Request, priority: int, now_s: float) -> None:
        if request.state is not State.ENDED:
            self._at(now_s).set_priority(request, priority)

    def set_backpressured(self, request: Request, backpressured: bool, now_s: float) -> None:
        """Pauses a request whose client is not reading, or lets it go on."""
        # An opaque one could not be resumed, or has no client here.
        live = request.state is not State.ENDED and not request.opaque
        if live and request.backpressured != backpressured:
            self._at(now_s).set_backpressured(request, backpressured)
            modes.pause_if_backpressured(self.state, request)

    def reconfigure(self, settings: CoreSettings, now_s: float) -> None:
        """Takes on new `tenants`, `priorities` and queue limits. All else must be as it was."""
        self._at(now_s).reconfigure(settings)

    def end_session(self, tenant: str, session_id: str, now_s: float) -> None:
        """Its KV is the first to be evicted. Its live turns go on."""
        self._at(now_s).cache.sessions.end((tenant, session_id))
        self.state.next.replan()

    def join(
        self,
        spec: WorkerSpec,
        now_s: float,
        cached_blocks: Iterable[int] = (),
        host_cached_blocks: Iterable[int] = (),
    ) -> Worker:
        """Begins an epoch. A worker of the same name must have left. Raises Incompatible."""
        self._at(now_s)
        return self._monitor.join(spec, CachedBlocks(cached_blocks, host_cached_blocks))

    def leave(self, worker: Worker, now_s: float) -> None:
        """Ends an epoch. The worker's requests go on elsewhere."""
        if worker in self._at(now_s).fleet:
            self._monitor.leave(worker)

    def drain(self, worker: Worker, now_s: float) -> None:
        """The worker appears among a plan's `drained` once it is empty."""
        if worker in self._at(now_s).fleet:
            self._monitor.drain(worker)

    def report(self, worker: Worker, report: Report, now_s: float) -> None:
        """Raises ProtocolViolation."""
        if worker in self._at(now_s).fleet:
            self._monitor.workers[worker].read(report)

    def count(self, worker: Worker, counts: Iterable[tuple[Request, int]], now_s: float) -> None:
        """Takes the answers' lengths of requests that were submitted with this `owner`."""
        self._at(now_s)
        if isinstance(worker, EngineWorker):
            worker.read_counts(counts)

    def own_event(self, request: Request, event: OwnEvent, now_s: float) -> None:
        """Such a request ends only by this, or with its worker's epoch."""
        self._at(now_s)
        if request.state is not State.ENDED and isinstance(request.owner, EngineWorker):
            request.owner.read_event(request, event)

    def plan(self, now_s: float) -> Plan:
        """Renews grants, starts waiting requests, and cuts batches."""
        state, builder = self._at(now_s), self.state.next
        if now_s >= self._wake_at_s:
            state.fail_late_transfers()
            state.cache.fail_late_copies(now_s)
            self._monitor.check()
            state.check_patience()
            intake.retry_unschedulable(state)
            builder.replan()
        if state.waiting and now_s >= self._dispatched_s + tuning.LOOK_AGAIN_S:
            builder.replan()
        if not builder.stale:  # a step that frees nothing touches only its own worker
            for worker in builder.stepped:
                grants.renew(state, self._throttle, worker)
                self._monitor.workers[worker].order_batches()
            quota.enforce(state)
        if builder.stale:
            self._plan_changed()
        if state.cache.copies:
            self._wake_at_s = min(self._wake_at_s, state.cache.next_timeout_s)
        wake_at_s = now_s if builder.offers > tuning.OFFERS_A_PLAN else self._wake_at_s
        plan = builder.take()
        if builder.stale:  # a step's report usually comes sooner, but a server may send none
            wake_at_s = min(wake_at_s, now_s + tuning.LOOK_AGAIN_S)
        plan.wake_at_s = wake_at_s if wake_at_s < inf else None
        return plan

    def _plan_changed(self) -> None:
        """Visits only the workers that have changed, or that change on the way."""
        state, monitor, fleet = self.state, self._monitor, self.state.fleet
        self._dispatched_s = state.now_s
        visited: dict[Worker, None] = {}
        changed = dict(state.next.stepped)
        while state.next.take_stale():
            monitor.move_off_draining()
            changed |= fleet.take_touched()
            for worker in changed:
                grants.renew(state, self._throttle, worker)
                saves.save_ahead(state, worker)
            quota.enforce(state)
            changed |= fleet.take_touched()
            self._dispatcher.run(changed)
            for worker in changed | fleet.touched:
                monitor.workers[worker].order_batches()
                saves.save_ahead(state, worker)
            visited |= changed
            changed = {}
        visited |= fleet.touched
        for worker in visited if state.next.retries else ():
            fleet.touch(worker)
        self._throttle.update()
        monitor.report_drained()
        self._wake_at_s = min(
            monitor.watch(visited),
            state.next_timeout_s if state.transfers else inf,
            state.check_patience(),
            state.queues.retry_s,
            state.cache.working_set.expire(state.now_s) if state.queues.deferred else inf,
            state.now_s + tuning.LOOK_AGAIN_S if state.waiting and state.queues.skips_some else inf,
            state.overdue.next_change_s(state.now_s) if self.ready else inf,
        )

    def _at(self, now_s: float) -> SchedulerState:
        self.state.now_s = now_s
        return self.state

    # What follows only reads.

    @property
    def ready(self) -> bool:
        """Whether the healthy workers can serve a request from start to end."""
        return self.state.fleet.ready

    def offers(self, feature: Feature) -> bool:
        """Whether any worker has, even one that has left."""
        return any(self.state.fleet.max_lengths(frozenset({feature})))

    @property
    def workers(self) -> Sequence[Worker]:
        return list(self.state.fleet)

    @property
    def policy_name(self) -> str:
        """Not the one in the settings if that needs a prefix cache and there is none."""
        return self._policy.name

    @property
    def preemptions(self) -> int:
        return self.state.preemptions

    @property
    def sessions(self) -> int:
        return len(self.state.cache.sessions)

    @property
    def waiting(self) -> int:
        return self.state.waiting

    @property
    def running(self) -> int:
        return len(self.state.requests) - self.state.waiting

    def requests(self, most: int) -> list[Request]:
        """The first live requests in scheduling order."""
        fleet, waiting = self.state.fleet, self.state.queues
        placed = (a.request for w in fleet for a in w.attempts.values() if a.current)
        nominated = (request for worker in fleet for request in worker.reservations)
        queues: list[Iterable[Request]] = [
            waiting.new,
            waiting.recompute,
            waiting.deferred,
            waiting.unschedulable,
        ]
        queued = (r for queue in (*queues, *waiting.own.values()) for r in islice(queue, most))
        found = {*placed, *nominated, *queued, *self.state.overdue.members}
        return sorted(found, key=Request.rank)[:most]

    def load(self, priority: int, now_s: float) -> Load:
        return load_at(self._at(now_s), self.state.settings.urgency(priority))

    def why_waiting(self, request: Request) -> Wait | None:
        if request.state not in WAITING:
            return None
        if request.backpressured:
            return Wait(Cause.READER)
        if (queue := self.state.queues.holding(request)) is None:
            return request.wait
        if not self.ready:
            return Wait(Cause.NO_WORKER)
        parked_behind = queue.is_parked(request) and self.state.queues.parked_behind(
            request.flow.tenant
        )
        first = parked_behind or queue.first()
        return (
            Wait(Cause.BEHIND, behind=first.ref())
            if first and first is not request
            else request.wait
        )
