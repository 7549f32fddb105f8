"""The order in which prompts are tokenized: by urgency, and then tenants in turn."""

from itertools import count

from baton.fair_queue import FairQueue, Flow
from scheduler_svc.server.requests.request import ServerRequest


class TokenizerQueue:
    """Within an urgency, the tenant that has had the least text taken goes next."""

    def __init__(self) -> None:
        self._places: dict[ServerRequest, tuple[int, Flow]] = {}
        self._queue = FairQueue[ServerRequest](key=lambda request: self._places[request][0])
        self._flows: dict[tuple[str, int], Flow] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._places)

    def add(self, request: ServerRequest, urgency: int) -> None:
        key, serial = (request.params.tenant, urgency), next(self._serials)
        if key not in self._flows:  # it starts level with the next, so being idle banks no credit
            peers = self._queue.in_order.irange_key((urgency, 0, 0), (urgency + 1, -1, 0))
            self._flows[key] = Flow(urgency, serial, next((peer.served for peer in peers), 0))
        self._places[request] = (serial, self._flows[key])
        self._queue.add(self._flows[key], request)

    def discard(self, request: ServerRequest) -> bool:
        """Whether it was here."""
        if request not in self._places:
            return False
        _, flow = self._places[request]
        self._queue.remove(flow, request)
        del self._places[request]
        if flow not in self._queue.by_flow:
            del self._flows[request.params.tenant, flow.urgency]
        return True

    def pop(self) -> ServerRequest:
        request = self._queue.first()
        assert request is not None
        self._places[request][1].served += request.estimated_tokens()
        self.discard(request)
        return request
