"""Where requests wait until their model is known and their text has become tokens."""

from collections.abc import Callable, Iterator
from itertools import islice

from sortedcontainers import SortedDict

from scheduler_svc.core.queueing import shedding
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.flows import Backlog
from scheduler_svc.server.errors import Refusal, Status, overloaded
from scheduler_svc.server.requests.request import ServerRequest

NO_WORKER = "no worker of its model has joined"
TOKENIZING = "it is being tokenized"

_SEARCH_REQUESTS = 4096

End = Callable[[ServerRequest, Status], None]


class PendingRequests:
    """It has the same limits as the core's queue, which its requests are bound for."""

    def __init__(self, end: End) -> None:
        self._end = end
        self._entries: dict[ServerRequest, tuple[int, int]] = {}  # with its tokens and its urgency
        self._by_urgency = SortedDict[int, dict[ServerRequest, None]]()
        self._backlog = Backlog()
        self._backlogs: dict[str, Backlog] = {}  # by tenant

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[ServerRequest]:
        return iter(self._entries)

    def add(self, request: ServerRequest, settings: CoreSettings, why: str) -> None:
        """Sheds less urgent requests if that makes room. Otherwise raises Refusal."""
        tenant, tokens = request.params.tenant, request.estimated_tokens()
        urgency = settings.urgency(request.params.priority)
        own = (other for other in self._less_urgent(urgency) if other.params.tenant == tenant)
        of_tenant = (self._backlogs.get(tenant, Backlog()), own)
        of_all = (self._backlog, self._less_urgent(urgency))
        try:
            shed = shedding.make_room(settings, tokens, of_tenant, of_all, self._tokens_of)
        except shedding.QueueFull as full:
            raise Refusal(overloaded(str(full))) from None
        for other, reason in shed.items():
            self._end(other, overloaded(reason))
        request.pending_reason = why
        self._insert(request, tokens, settings)

    def remove(self, request: ServerRequest) -> int:
        """Returns the tokens that it counted for."""
        request.pending, tenant = False, request.params.tenant
        tokens, urgency = self._entries.pop(request)
        del self._by_urgency[urgency][request]
        if not self._by_urgency[urgency]:
            del self._by_urgency[urgency]
        self._backlog.add(tokens, -1)
        self._backlogs[tenant].add(tokens, -1)
        if not self._backlogs[tenant].requests:
            del self._backlogs[tenant]
        return tokens

    def reprioritize(self, request: ServerRequest, settings: CoreSettings) -> None:
        self._insert(request, self.remove(request), settings)

    def _insert(self, request: ServerRequest, tokens: int, settings: CoreSettings) -> None:
        request.pending, urgency = True, settings.urgency(request.params.priority)
        self._entries[request] = (tokens, urgency)
        self._by_urgency.setdefault(urgency, {})[request] = None
        self._backlog.add(tokens, 1)
        self._backlogs.setdefault(request.params.tenant, Backlog()).add(tokens, 1)

    def _tokens_of(self, request: ServerRequest) -> int:
        return self._entries[request][0]

    def _less_urgent(self, urgency: int) -> Iterator[ServerRequest]:
        """The last in the order first, and resumed answers after all the others."""
        levels = self._by_urgency.irange(minimum=urgency + 1, reverse=True)
        requests = (other for level in levels for other in reversed(self._by_urgency[level]))
        resumed = []
        for other in islice(requests, _SEARCH_REQUESTS):
            if other.output_tokens:
                resumed.append(other)
            else:
                yield other
        yield from resumed
