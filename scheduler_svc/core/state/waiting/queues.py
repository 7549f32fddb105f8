"""Every queue of one model, and which of them a pass looks at."""

from collections.abc import Callable, Iterable
from itertools import islice
from math import ceil, inf
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.flows import Tenant
from scheduler_svc.core.state.waiting.queue import Queue


class _Parked(NamedTuple):
    first: Request  # that found its tenant's quota used up
    undo: list[Callable[[], None]]


class WaitingQueues:
    """A request is in at most one."""

    def __init__(self) -> None:
        self.new = Queue()  # requests with no token yet
        self.recompute = Queue()  # answers that have begun, and need their KV computed again
        self.deferred = Queue()  # turns whose whole sessions wait, so that they block no other
        self.resumable: dict[Worker, Queue] = {}  # for each worker, those whose KV it holds
        self.own: dict[Worker, Queue] = {}  # and its own requests that wait to be admitted
        # Requests that none of the present workers can serve, set aside so that they block
        # nobody, each with the time at which to ask whether any ever will.
        self.unschedulable: dict[Request, float] = {}
        self.retry_s = inf  # the first of those times
        self.promoted: dict[Request, None] = {}  # they go before all queues
        self.skips_some = False  # the last pass left out some workers' queues
        self._places: dict[Request, Queue] = {}
        self._of_workers: dict[Queue, None] = {}  # those in use, the longest without a turn first
        self._parked: dict[Tenant, _Parked] = {}

    def add_worker(self, worker: Worker) -> None:
        self.resumable[worker], self.own[worker] = Queue(has_kv=True), Queue()

    def remove_worker(self, worker: Worker) -> None:
        del self.resumable[worker], self.own[worker]

    def holding(self, request: Request) -> Queue | None:
        return self._places.get(request)

    def queue_for(self, request: Request) -> Queue:
        if request.attempt:
            return self.resumable[request.attempt.worker]
        if request.owner:
            return self.own[request.owner]
        if request.turn and request.turn.deferred:
            return self.deferred
        return self.recompute if request.output else self.new

    def add(self, request: Request) -> None:
        self._places[request] = queue = self.queue_for(request)
        queue.add(request)
        if request.attempt or request.owner:
            self._of_workers[queue] = None

    def add_promoted(self, request: Request) -> None:
        self.promoted[request] = None

    def discard(self, request: Request) -> None:
        if (queue := self._places.pop(request, None)) is None:
            self.promoted.pop(request, None)
            return
        queue.remove(request)
        if not queue:
            self._of_workers.pop(queue, None)

    def for_pass(self, changed: Iterable[Worker]) -> dict[Queue, None]:
        """The shared queues, those of the workers that changed, and a few others in turn."""
        queues = {queue: None for queue in (self.new, self.recompute, self.deferred) if queue}
        turns = self._of_workers
        self.skips_some = len(turns) > tuning.OTHER_QUEUES_A_PASS
        if not self.skips_some:
            return queues | turns
        taken = dict.fromkeys(islice(turns, tuning.OTHER_QUEUES_A_PASS))
        for worker in changed:
            taken |= dict.fromkeys(filter(None, (self.resumable[worker], self.own[worker])))
        for queue in taken:
            turns[queue] = turns.pop(queue)
        return queues | taken

    # Tenants at their quotas. Only a change in one of their own requests can let them go on.

    def park(self, request: Request) -> None:
        """No pass looks at it, or at those of its tenant behind it."""
        if (queue := self.holding(request)) and (undo := queue.park(request)):
            self._parked.setdefault(request.flow.tenant, _Parked(request, [])).undo.append(undo)

    def parked_behind(self, tenant: Tenant) -> Request | None:
        return parked.first if (parked := self._parked.get(tenant)) else None

    def unpark(self, tenant: Tenant) -> bool:
        """Whether it was parked."""
        parked = self._parked.pop(tenant, None)
        for undo in parked.undo if parked else ():
            undo()
        return parked is not None

    def unpark_all(self) -> None:
        for tenant in list(self._parked):
            self.unpark(tenant)

    # The unschedulable

    def retry_at(self, request: Request, at_s: float) -> None:
        """On a whole second, so that the unschedulable are gone through at most once a second."""
        self.unschedulable[request] = at_s = ceil(at_s) if at_s < inf else inf
        self.retry_s = min(self.retry_s, at_s)

    def take_retries(self, now_s: float) -> list[Request]:
        """They stay unschedulable, with no time, until they are given another."""
        if now_s < self.retry_s:
            return []
        due = [request for request, at_s in self.unschedulable.items() if at_s <= now_s]
        self.unschedulable.update(dict.fromkeys(due, inf))
        self.retry_s = min(self.unschedulable.values(), default=inf)
        return due
