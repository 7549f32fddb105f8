"""Waiting requests, by priority, then tenant share, then the policy's key, then arrival."""

from collections.abc import Container, Iterator
from heapq import merge
from itertools import islice
from math import ceil, inf

from baton.fair_queue import FairQueue, FlowQueue
from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.flows import Backlog, Tenant
from scheduler_svc.core.state.request import Kind

# Requests that can be skipped together: those of a kind, and of a tenant if it has a quota.
_Group = tuple[Tenant | None, Kind]


class Queue:
    def __init__(self) -> None:
        self.tokens = self._requests = 0
        self._groups: dict[_Group, FairQueue[Request]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __iter__(self) -> Iterator[Request]:
        return (request for flow in self._flows() for request in flow.items)

    def add(self, request: Request) -> None:
        if (group := self._group_of(request)) not in self._groups:
            self._groups[group] = FairQueue(key=Request.rank_in_flow)
        self._groups[group].add(request.flow, request)
        self.tokens += request.length
        self._requests += 1

    def remove(self, request: Request) -> None:
        group = self._group_of(request)
        self._groups[group].remove(request.flow, request)
        if not self._groups[group]:
            del self._groups[group]
        self.tokens -= request.length
        self._requests -= 1

    def first(
        self, skip: Container[Tenant | Kind] = (), passed: Container[Request] = ()
    ) -> Request | None:
        blocks = (lambda request: request.flow.tenant in skip) if skip else None
        best = None
        for (tenant, kind), queue in self._groups.items():
            found = None if tenant in skip or kind in skip else queue.first(passed, blocks)
            if found and (best is None or _rank(found) < _rank(best)):
                best = found
        return best

    def front(self, most: int) -> list[Request]:
        """Up to `most` requests, shared among the first few flows."""
        flows = list(islice(self._flows(), tuning.REVIEW_FLOWS))
        return [request for flow in flows for request in islice(flow.items, most // len(flows))]

    def ahead_of(self, urgency: int) -> Backlog:
        """Roughly what would go before a new request. Past some hundred flows, that is plenty."""
        flows = islice(self._flows(), tuning.COUNTED_FLOWS)
        requests = sum(len(flow.items) for flow in flows if flow.flow.urgency <= urgency)
        return Backlog(requests, requests and requests * self.tokens // self._requests)

    def last_unstarted(self, less_urgent_than: int, tenant: Tenant | None) -> Iterator[Request]:
        """From the back, of one tenant or of all."""
        if tenant is None:
            flows = self._flows(reverse=True)
        else:
            own = (flow for _, flow in sorted(tenant.flows.items(), reverse=True))
            groups = self._groups.values()
            flows = (queue.by_flow[f] for f in own for queue in groups if f in queue.by_flow)
        for flow in flows:
            if flow.flow.urgency <= less_urgent_than:
                return
            yield from (request for request in reversed(flow.items) if not request.started)

    def _group_of(self, request: Request) -> _Group:
        """A flow stays in its group if its tenant's quota comes or goes meanwhile."""
        tenant, kind = request.flow.tenant, request.kind
        usual, other = (tenant, None) if tenant.settings.kv_quota_tokens else (None, tenant)
        queue = self._groups.get((other, kind))
        return (other if queue and request.flow in queue.by_flow else usual, kind)

    def _flows(self, *, reverse: bool = False) -> Iterator[FlowQueue[Request]]:
        groups = [reversed(q.in_order) if reverse else q.in_order for q in self._groups.values()]
        return iter(merge(*groups, key=FlowQueue.rank, reverse=reverse))


def _rank(request: Request) -> tuple[object, ...]:
    flow = request.flow
    return (flow.urgency, flow.served, flow.serial, *request.rank_in_flow())


class WaitingQueues:
    """Every queue of one model. A request is in at most one."""

    def __init__(self) -> None:
        self.new = Queue()  # requests with no token yet
        self.recompute = Queue()  # answers that have begun, and need their KV computed again
        self.resumable: dict[Worker, Queue] = {}  # for each worker, those whose KV it holds
        self.own: dict[Worker, Queue] = {}  # and its own requests that wait to be admitted
        # Requests that none of the present workers can serve, set aside so that they block
        # nobody, each with the time at which to ask whether any ever will.
        self.unschedulable: dict[Request, float] = {}
        self.retry_s = inf  # the first of those times
        self._places: dict[Request, Queue] = {}

    def add_worker(self, worker: Worker) -> None:
        self.resumable[worker], self.own[worker] = Queue(), Queue()

    def remove_worker(self, worker: Worker) -> None:
        del self.resumable[worker], self.own[worker]

    def holding(self, request: Request) -> Queue | None:
        return self._places.get(request)

    def queue_for(self, request: Request) -> Queue:
        if request.attempt:
            return self.resumable[request.attempt.worker]
        if request.owner:
            return self.own[request.owner]
        return self.recompute if request.output else self.new

    def add(self, request: Request) -> None:
        self._places[request] = queue = self.queue_for(request)
        queue.add(request)

    def discard(self, request: Request) -> None:
        if (queue := self._places.pop(request, None)) is not None:
            queue.remove(request)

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
