"""The order in which prompts are tokenized: by urgency, and then tenants in turn."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from sortedcontainers import SortedKeyList

from scheduler_svc.server.requests.request import ServerRequest


@dataclass(slots=True, eq=False)
class _Flow:
    """One tenant's requests at one urgency."""

    tenant: str
    urgency: int
    served_tokens: int
    serial: int
    requests: OrderedDict[ServerRequest, None] = field(default_factory=OrderedDict)

    def rank(self) -> tuple[int, int, int]:
        return (self.urgency, self.served_tokens, self.serial)


class FairQueue:
    """Within an urgency, the tenant that has had the least text taken goes next."""

    def __init__(self) -> None:
        self._order = SortedKeyList[_Flow, tuple[int, int, int]](key=_Flow.rank)
        self._flows: dict[tuple[str, int], _Flow] = {}
        self._flow_of: dict[ServerRequest, _Flow] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._flow_of)

    def add(self, request: ServerRequest, urgency: int) -> None:
        tenant = request.params.tenant
        flow = self._flows.get((tenant, urgency)) or self._open(tenant, urgency)
        flow.requests[request] = None
        self._flow_of[request] = flow

    def discard(self, request: ServerRequest) -> bool:
        """Whether it was here."""
        if (flow := self._flow_of.pop(request, None)) is None:
            return False
        del flow.requests[request]
        if not flow.requests:
            self._order.remove(flow)
            del self._flows[flow.tenant, flow.urgency]
        return True

    def pop(self) -> ServerRequest:
        flow = self._order.pop(0)
        request = next(iter(flow.requests))
        flow.served_tokens += request.estimated_tokens()
        self._order.add(flow)
        self.discard(request)
        return request

    def _open(self, tenant: str, urgency: int) -> _Flow:
        """It starts level with the next of its urgency, so being idle banks no credit."""
        first = next(self._order.irange_key((urgency, 0, 0), (urgency + 1, -1, 0)), None)
        flow = _Flow(tenant, urgency, first.served_tokens if first else 0, next(self._serials))
        self._flows[tenant, urgency] = flow
        self._order.add(flow)
        return flow
