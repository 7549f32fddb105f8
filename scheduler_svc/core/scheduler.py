"""The core's one entrance. Tell it what happened, then ask it for a plan."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from math import inf

from scheduler_svc.core import (
    easing,
    grants,
    health,
    intake,
    preemption,
    quota,
    reports,
    self_paced,
)
from scheduler_svc.core.batching import order_batches
from scheduler_svc.core.books import Books
from scheduler_svc.core.dispatch import dispatch
from scheduler_svc.core.messages import Feature, OwnEvent, Plan, Report, WorkerSpec
from scheduler_svc.core.policies import Policy, load_policy
from scheduler_svc.core.reasons import Cause, Note, Wait
from scheduler_svc.core.request import Outcome, Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.states import WAITING, State
from scheduler_svc.core.worker import Worker

# Plain decode steps free no room, but they do change slack and forecasts. While requests wait,
# such steps lead to a new look at the queue this often.
_LOOK_AGAIN_S = 0.02


class Scheduler:
    """Schedules one model. Times are seconds on any clock that never goes back.

    Events only update the books. Any number of them may precede a call of `plan`. An event about
    a request that has ended, or a worker that has left, is ignored.
    """

    def __init__(
        self,
        settings: CoreSettings,
        attempt_ids: Iterator[int] | None = None,
        policy: Policy | None = None,
    ) -> None:
        """Raises SettingError for a policy that cannot be loaded."""
        self.books = Books(settings, policy or load_policy(settings), attempt_ids or count(1))
        self._dispatched_s = 0.0
        self._wake_at_s: float | None = None

    def submit(self, request: Request, now_s: float) -> None:
        """A request that is refused appears among the next plan's `ended`, like any other."""
        intake.submit(self._at(now_s), request)

    def end(self, request: Request, outcome: Outcome, now_s: float, detail: str = "") -> None:
        """Ends a request from outside: a cancel, a deadline or a stop string."""
        if request.state is not State.ENDED:
            self._at(now_s).end(request, outcome, detail)

    def set_priority(self, request: Request, priority: int, now_s: float) -> None:
        if request.state is State.ENDED:
            return
        books = self._at(now_s)
        request.record(now_s, Note(f"priority changed from {request.priority} to {priority}"))
        with books.reordering(request):
            books.tenants.change_priority(request, priority)

    def set_held(self, request: Request, held: bool, now_s: float) -> None:
        """Pauses a request whose client is not reading, or lets it go on."""
        if request.state is not State.ENDED and request.held != held:
            preemption.set_held(self._at(now_s), request, held)

    def reconfigure(self, settings: CoreSettings, now_s: float) -> None:
        """Takes on new `tenants`, `priorities` and queue limits. All else must be as it was."""
        self._at(now_s).reconfigure(settings)

    def join(self, spec: WorkerSpec, now_s: float, cached_blocks: Iterable[int] = ()) -> Worker:
        """Begins an epoch. A worker of the same name must have left. Raises Incompatible."""
        return health.join(self._at(now_s), spec, cached_blocks)

    def leave(self, worker: Worker, now_s: float) -> None:
        """Ends an epoch. The worker's requests go on elsewhere."""
        if worker in self.books.fleet:
            health.leave(self._at(now_s), worker)

    def drain(self, worker: Worker, now_s: float) -> None:
        """The worker appears among a plan's `drained` once it is empty."""
        if worker in self.books.fleet:
            health.drain(self._at(now_s), worker)

    def report(self, worker: Worker, report: Report, now_s: float) -> None:
        """Raises ProtocolViolation."""
        if worker in self.books.fleet:
            reports.apply(self._at(now_s), worker, report)

    def count(self, worker: Worker, counts: Iterable[tuple[Request, int]], now_s: float) -> None:
        """Takes the answers' lengths of requests that were submitted with this `home`."""
        books = self._at(now_s)
        for request, output_tokens in counts:
            if request in worker.own:
                self_paced.count(books, request, output_tokens)
        if not worker.starving:
            worker.reserve.went_well()

    def own_event(self, request: Request, event: OwnEvent, now_s: float) -> None:
        """Such a request ends only by this, or with its worker's epoch."""
        if request.state is not State.ENDED:
            self_paced.own_event(self._at(now_s), request, event)

    def plan(self, now_s: float) -> Plan:
        books = self._at(now_s)
        if self._wake_at_s is not None and now_s >= self._wake_at_s:
            health.check(books)
            intake.expire_shelf(books)
            books.changed = True
        if books.waiting and now_s >= self._dispatched_s + _LOOK_AGAIN_S:
            books.changed = True
        if books.changed:
            self._plan_all()
        else:
            self._plan_for(books.stepped)
            if books.changed:
                self._plan_all()
        books.stepped.clear()
        books.just_run.clear()
        books.changed, books.try_again = books.try_again, False
        plan, books.plan = books.plan, Plan()
        plan.wake_at_s = self._wake_at_s
        if books.changed:  # a step's report usually comes sooner, but a server may send none
            plan.wake_at_s = min(plan.wake_at_s or inf, now_s + _LOOK_AGAIN_S)
        return plan

    def _plan_all(self) -> None:
        books = self.books
        self._dispatched_s = books.now_s
        while books.changed:
            books.changed = False
            health.move_off_draining(books)
            for worker in books.fleet:
                grants.renew(books, worker)
            quota.enforce(books)
            dispatch(books)
            for worker in books.fleet:
                order_batches(books, worker)
        books.prompts_press = easing.prompts_press(books)
        health.report_drained(books)
        timers = (health.next_check_s(books), books.next_timer_s())
        self._wake_at_s = min((at_s for at_s in timers if at_s is not None), default=None)

    def _plan_for(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            grants.renew(self.books, worker)
            order_batches(self.books, worker)
        quota.enforce(self.books)

    def _at(self, now_s: float) -> Books:
        self.books.now_s = now_s
        return self.books

    # What follows only reads.

    @property
    def ready(self) -> bool:
        """Whether the healthy workers can serve a request from start to end."""
        return self.books.fleet.ready

    def offers(self, feature: Feature) -> bool:
        """Whether any worker has, even one that has left."""
        return any(self.books.fleet.reach(frozenset({feature})))

    @property
    def workers(self) -> Sequence[Worker]:
        return list(self.books.fleet)

    @property
    def policy_name(self) -> str:
        """Not the one in the settings if that needs a prefix cache and there is none."""
        return self.books.policy.name

    @property
    def preemptions(self) -> int:
        return self.books.preemptions

    @property
    def waiting(self) -> int:
        return self.books.waiting

    @property
    def running(self) -> int:
        return len(self.books.requests) - self.books.waiting

    def requests(self, most: int) -> list[Request]:
        """The first live requests in scheduling order."""
        books = self.books
        placed = (a.request for w in books.fleet for a in w.attempts.values() if a.current)
        claiming = (request for worker in books.fleet for request in worker.claims)
        queues: list[Iterable[Request]] = [books.queue, books.restarts, books.shelf]
        queues += books.fleet.brought.values()
        queued = (request for queue in queues for request in islice(queue, most))
        found = {*placed, *claiming, *queued, *books.lane.members}
        return sorted(found, key=Request.rank)[:most]

    def why_waiting(self, request: Request) -> Wait | None:
        if request.state not in WAITING:
            return None
        if request.held:
            return Wait(Cause.READER)
        if request.queue is not None and not self.ready:
            return Wait(Cause.NO_WORKER)
        first = request.queue.first() if request.queue is not None else None
        if first is not None and first is not request and not request.promoted:
            return Wait(Cause.BEHIND, behind=first.as_other())
        return request.wait
