"""One queue of waiting requests, by priority, tenant share, the policy's key and arrival."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from functools import partial
from heapq import merge
from itertools import islice

from baton.fair_queue import FairQueue, FlowQueue
from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.flows import Backlog, Tenant
from scheduler_svc.core.state.request import Kind
from scheduler_svc.core.state.sorted_index import SortedIndex


class _Group(FairQueue[Request]):
    """Requests that can be skipped together: of one kind, and of one tenant if it has a quota."""

    def __init__(self, tenant: Tenant | None, kind: Kind) -> None:
        super().__init__(key=Request.rank_in_flow)
        self.tenant, self.kind = tenant, kind
        self.parked = False

    def rank(self) -> tuple[object, ...]:
        first = self.first()
        assert first
        return _flow_rank(first)


class Queue:
    def __init__(self, has_kv: bool = False) -> None:
        self.has_kv = has_kv  # its requests have, and so have their quota too
        self.tokens = self._requests = 0
        self._only: Request | None = None  # most requests wait alone, and need no sorting
        self._groups: dict[tuple[Tenant | None, Kind], _Group] = {}
        self._kinds: Counter[Kind] = Counter()  # of the groups
        # A group's rank only grows, so it is sorted again when it is met with a stale one.
        self._fronts: dict[Kind, SortedIndex[_Group]] = {}
        self._flows = SortedIndex[FlowQueue[Request]]()  # of all groups, as they ranked at first

    def __bool__(self) -> bool:
        return self._requests > 0

    def __iter__(self) -> Iterator[Request]:
        self._sort_only()
        return (request for flow in self._flows for request in flow.items)

    def add(self, request: Request) -> None:
        if self._requests:
            self._sort_only()
            self._sort(request)
        else:
            self._only = request
        self.tokens += request.length
        self._requests += 1

    def remove(self, request: Request) -> None:
        self.tokens -= request.length
        self._requests -= 1
        if request is self._only:
            self._only = None
            return
        group = self._groups[key := self._group_key(request)]
        flow = group.by_flow[request.flow]
        group.remove(request.flow, request)
        if not flow.items:
            self._flows.discard(flow)
        if not group:
            del self._groups[key]
            self._kinds -= Counter([group.kind])
            self._leave_front(group)

    def first(
        self, skip: Container[Tenant | Kind] = (), passed: Container[Request] = ()
    ) -> Request | None:
        """It leaves out the parked."""
        if only := self._only:
            left_out = only in passed or (skip and (only.flow.tenant in skip or only.kind in skip))
            return None if left_out else only
        best = None
        for kind, front in self._fronts.items():
            if kind not in skip:
                best = _first_of(front, skip, passed, best)
        return best

    def front(self, most: int) -> list[Request]:
        """Up to `most` requests, shared among the first few flows."""
        if self._only:
            return [self._only]
        few = tuning.REVIEW_FLOWS
        groups = [group for front in self._fronts.values() for group in islice(front, few)]
        flows = list(islice(merge(*(g.in_order for g in groups), key=FlowQueue.rank), few))
        return [request for flow in flows for request in islice(flow.items, most // len(flows))]

    def ahead_of(self, urgency: int) -> Backlog:
        """Roughly what would go before a new request. Past some hundred flows, that is plenty."""
        self._sort_only()
        flows = islice(self._flows, tuning.COUNTED_FLOWS)
        ahead = (flow.items for flow in flows if flow.flow.urgency <= urgency)
        # One that waits for its quota holds nobody up.
        requests = sum(len(items) for items in ahead if not self.is_parked(items[0]))
        return Backlog(requests, requests and requests * self.tokens // self._requests)

    def last_unstarted(self, less_urgent_than: int, tenant: Tenant | None) -> Iterator[Request]:
        """From the back, of one tenant or of all."""
        self._sort_only()
        for flow in reversed(self._flows) if tenant is None else self._last_flows_of(tenant):
            if flow.flow.urgency <= less_urgent_than:
                return
            yield from (request for request in reversed(flow.items) if not request.started)

    def park(self, request: Request) -> Callable[[], None] | None:
        """Keeps its group from the front, if that is its tenant's own. Returns what undoes that."""
        self._sort_only()
        group = self._groups[self._group_key(request)]
        if group.tenant is None:
            return None
        group.parked = True
        self._leave_front(group)
        return partial(self._unpark, group)

    def is_parked(self, request: Request) -> bool:
        return request is not self._only and self._groups[self._group_key(request)].parked

    def _unpark(self, group: _Group) -> None:
        group.parked = False
        if group:
            self._enter_front(group)

    def _sort_only(self) -> None:
        if only := self._only:
            self._only = None
            self._sort(only)

    def _sort(self, request: Request) -> None:
        if (group := self._groups.get(key := self._group_key(request))) is None:
            group = self._groups[key] = _Group(*key)
            self._kinds[group.kind] += 1
        is_new = request.flow not in group.by_flow
        group.add(request.flow, request)
        if is_new:
            self._flows.set(group.by_flow[request.flow], _flow_rank(request))
            if not group.parked:
                self._enter_front(group)

    def _enter_front(self, group: _Group) -> None:
        if group.kind not in self._fronts:
            self._fronts[group.kind] = SortedIndex()
        self._fronts[group.kind].set(group, group.rank())

    def _leave_front(self, group: _Group) -> None:
        if (front := self._fronts.get(group.kind)) is not None:
            front.discard(group)
            if not front:
                del self._fronts[group.kind]

    def _group_key(self, request: Request) -> tuple[Tenant | None, Kind]:
        """A flow stays in its group if its tenant's quota comes or goes meanwhile."""
        tenant, kind = request.flow.tenant, request.kind
        usual, other = (tenant, None) if tenant.settings.kv_quota_tokens else (None, tenant)
        group = self._groups.get((other, kind))
        return (other if group and request.flow in group.by_flow else usual, kind)

    def _last_flows_of(self, tenant: Tenant) -> Iterator[FlowQueue[Request]]:
        keys = [(owner, kind) for owner in (tenant, None) for kind in self._kinds]
        groups = [self._groups[key] for key in keys if key in self._groups]
        for flow in tenant.least_urgent_first() if groups else ():
            yield from (group.by_flow[flow] for group in groups if flow in group.by_flow)


def _first_of(
    front: SortedIndex[_Group],
    skip: Container[Tenant | Kind],
    passed: Container[Request],
    best: Request | None,
) -> Request | None:
    blocks = (lambda request: request.flow.tenant in skip) if skip else None
    place = 0
    while place < len(front):
        group = front[place]
        if len(front) > 1 and front.set(group, rank := group.rank()):
            continue
        if best and len(front) > 1 and _flow_rank(best) < rank:
            break
        found = None if group.tenant in skip else group.first(passed, blocks)
        if found and (best is None or _rank(found) < _rank(best)):
            best = found
        place += 1
    return best


def _flow_rank(request: Request) -> tuple[object, ...]:
    flow = request.flow
    return (flow.urgency, flow.served, flow.serial)


def _rank(request: Request) -> tuple[object, ...]:
    return (*_flow_rank(request), *request.rank_in_flow())
