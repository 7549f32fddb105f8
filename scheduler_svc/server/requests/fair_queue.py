"""The order in which prompts are tokenized: by urgency, and then tenants in turn."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from sortedcontainers import SortedKeyList

from scheduler_svc.server.requests.pending import weight_tokens
from scheduler_svc.server.requests.request import ServerRequest


@dataclass(slots=True, eq=False)
class _Line:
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
        self._order = SortedKeyList[_Line, tuple[int, int, int]](key=_Line.rank)
        self._lines: dict[tuple[str, int], _Line] = {}
        self._places: dict[ServerRequest, _Line] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, request: ServerRequest) -> bool:
        return request in self._places

    def add(self, request: ServerRequest, urgency: int) -> None:
        tenant = request.params.tenant
        line = self._lines.get((tenant, urgency)) or self._open(tenant, urgency)
        line.requests[request] = None
        self._places[request] = line

    def remove(self, request: ServerRequest) -> None:
        line = self._places.pop(request)
        del line.requests[request]
        if not line.requests:
            self._order.remove(line)
            del self._lines[line.tenant, line.urgency]

    def pop(self) -> ServerRequest:
        line = self._order.pop(0)
        request = next(iter(line.requests))
        line.served_tokens += weight_tokens(request)
        self._order.add(line)
        self.remove(request)
        return request

    def _open(self, tenant: str, urgency: int) -> _Line:
        """It starts level with the next of its urgency, so being idle banks no credit."""
        first = next(self._order.irange_key((urgency, 0, 0), (urgency + 1, -1, 0)), None)
        line = _Line(tenant, urgency, first.served_tokens if first else 0, next(self._serials))
        self._lines[tenant, urgency] = line
        self._order.add(line)
        return line
