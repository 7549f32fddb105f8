"""Waiting requests, by priority, then tenant share, then the policy's key, then arrival."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import islice

from sortedcontainers import SortedKeyList

from scheduler_svc.core.request import Key, Request
from scheduler_svc.core.tenants import Flow, Tenant


@dataclass(slots=True, eq=False)
class _Line:
    """The requests of one flow. `served` is the flow's share when the line was last filed."""

    flow: Flow
    served: float
    requests: SortedKeyList[Request, tuple[bool, Key, float, int]] = field(
        default_factory=lambda: SortedKeyList(key=Request.rank_in_flow)
    )

    def rank(self) -> tuple[int, float, int]:
        return (self.flow.urgency, self.served, self.flow.serial)


class Queue:
    """A request's rank within its flow must not change while it is in here.

    Shares do change, with every token. They only grow, so it is enough to refile a line when it
    is met near the front with a stale one.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self._by_flow: dict[Flow, _Line] = {}
        self._lines = SortedKeyList[_Line, tuple[int, float, int]](key=_Line.rank)

    def __bool__(self) -> bool:
        return bool(self._by_flow)

    def __iter__(self) -> Iterator[Request]:
        return (request for line in self._lines for request in line.requests)

    def add(self, request: Request) -> None:
        line = self._by_flow.get(request.flow)
        if line is None:
            line = self._by_flow[request.flow] = _Line(request.flow, request.flow.served)
            self._lines.add(line)
        line.requests.add(request)
        self.tokens += request.length
        request.queue = self

    def remove(self, request: Request) -> None:
        line = self._by_flow[request.flow]
        line.requests.remove(request)
        if not line.requests:
            self._lines.remove(line)
            del self._by_flow[request.flow]
        self.tokens -= request.length
        request.queue = None

    def first(
        self, skip: Container[Tenant] = (), passed: Container[Request] = ()
    ) -> Request | None:
        index = 0
        while index < len(self._by_flow):
            line = self._lines[index]
            if line.served != line.flow.served:
                del self._lines[index]
                line.served = line.flow.served
                self._lines.add(line)
                continue
            if line.flow.tenant not in skip:
                for request in line.requests:
                    if request not in passed:
                        return request
            index += 1
        return None

    def front(self, most: int) -> list[Request]:
        """Up to `most` requests, shared among the first few flows."""
        lines = list(islice(self._lines, 8))
        return [request for line in lines for request in islice(line.requests, most // len(lines))]

    def last_unstarted(self, less_urgent_than: int, tenant: Tenant | None) -> Iterator[Request]:
        """From the back, of one tenant or of all."""
        if tenant is None:
            lines: Iterator[_Line] = reversed(self._lines)
        else:
            flows = (flow for _, flow in sorted(tenant.flows.items(), reverse=True))
            lines = (self._by_flow[flow] for flow in flows if flow in self._by_flow)
        for line in lines:
            if line.flow.urgency <= less_urgent_than:
                return
            yield from (request for request in reversed(line.requests) if not request.started)
