"""Waiting requests, by priority, then tenant share, then the policy's key, then arrival."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from heapq import merge
from itertools import islice

from sortedcontainers import SortedKeyList

from scheduler_svc.core.request import Key, Kind, Request
from scheduler_svc.core.tenants import Flow, Tenant

# Lines that can be skipped together: those of a kind, and of a tenant if it has a quota.
_Group = tuple[Tenant | None, Kind]


@dataclass(slots=True, eq=False)
class _Line:
    """A flow's requests of one kind. `served` is the flow's share when it was last filed."""

    flow: Flow
    served: float
    group: _Group
    requests: SortedKeyList[Request, tuple[bool, Key, float, int]] = field(
        default_factory=lambda: SortedKeyList(key=Request.rank_in_flow)
    )

    def rank(self) -> tuple[int, float, int]:
        return (self.flow.urgency, self.served, self.flow.serial)


_Lines = SortedKeyList[_Line, tuple[int, float, int]]


class Queue:
    """A request's rank within its flow must not change while it is in here.

    Shares do change, with every token. They only grow, so it is enough to refile a line when it
    is met near the front with a stale one.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self._by_flow: dict[tuple[Flow, Kind], _Line] = {}
        self._groups: dict[_Group, _Lines] = {}

    def __bool__(self) -> bool:
        return bool(self._by_flow)

    def __iter__(self) -> Iterator[Request]:
        return (request for line in self._in_order() for request in line.requests)

    def add(self, request: Request) -> None:
        flow, kind = request.flow, request.kind
        line = self._by_flow.get((flow, kind))
        if line is None:
            group = (flow.tenant if flow.tenant.settings.kv_quota_tokens else None, kind)
            line = self._by_flow[flow, kind] = _Line(flow, flow.served, group)
            if group not in self._groups:
                self._groups[group] = _Lines(key=_Line.rank)
            self._groups[group].add(line)
        line.requests.add(request)
        self.tokens += request.length
        request.queue = self

    def remove(self, request: Request) -> None:
        line = self._by_flow[request.flow, request.kind]
        line.requests.remove(request)
        if not line.requests:
            self._groups[line.group].remove(line)
            if not self._groups[line.group]:
                del self._groups[line.group]
            del self._by_flow[request.flow, request.kind]
        self.tokens -= request.length
        request.queue = None

    def first(
        self, skip: Container[Tenant | Kind] = (), passed: Container[Request] = ()
    ) -> Request | None:
        best: tuple[_Line, Request] | None = None
        for (tenant, kind), lines in self._groups.items():
            found = None if tenant in skip or kind in skip else _first_of(lines, skip, passed)
            if found and (best is None or _rank(*found) < _rank(*best)):
                best = found
        return best[1] if best else None

    def front(self, most: int) -> list[Request]:
        """Up to `most` requests, shared among the first few flows."""
        lines = list(islice(self._in_order(), 8))
        return [request for line in lines for request in islice(line.requests, most // len(lines))]

    def last_unstarted(self, less_urgent_than: int, tenant: Tenant | None) -> Iterator[Request]:
        """From the back, of one tenant or of all."""
        if tenant is None:
            lines = self._in_order(reverse=True)
        else:
            flows = (flow for _, flow in sorted(tenant.flows.items(), reverse=True))
            keys = (
                (flow, kind) for flow in flows for kind in {kind: 0 for _, kind in self._groups}
            )
            lines = (self._by_flow[key] for key in keys if key in self._by_flow)
        for line in lines:
            if line.flow.urgency <= less_urgent_than:
                return
            yield from (request for request in reversed(line.requests) if not request.started)

    def _in_order(self, *, reverse: bool = False) -> Iterator[_Line]:
        groups = [reversed(lines) if reverse else lines for lines in self._groups.values()]
        return iter(merge(*groups, key=_Line.rank, reverse=reverse))


def _rank(line: _Line, request: Request) -> tuple[object, ...]:
    return (*line.rank(), *request.rank_in_flow())


def _first_of(
    lines: _Lines, skip: Container[Tenant | Kind], passed: Container[Request]
) -> tuple[_Line, Request] | None:
    index, count = 0, len(lines)
    while index < count:
        line = lines[index]
        if line.served != line.flow.served:
            del lines[index]
            line.served = line.flow.served
            lines.add(line)
            continue
        if line.flow.tenant not in skip:
            for request in line.requests:
                if request not in passed:
                    return line, request
        index += 1
    return None
