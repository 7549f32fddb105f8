"""Where requests wait until their model is known and their text has become tokens."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice

from sortedcontainers import SortedDict

from scheduler_svc.core.settings import CoreSettings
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
        self._tokens = 0
        self._tenant_requests: Counter[str] = Counter()
        self._tenant_tokens: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[ServerRequest]:
        return iter(self._entries)

    def add(self, request: ServerRequest, settings: CoreSettings, why: str) -> None:
        """Sheds less urgent requests if that makes room. Otherwise raises Refusal."""
        tokens = request.estimated_tokens()
        for other, status in self._to_shed(request, tokens, settings).items():
            self._end(other, status)
        request.pending_reason = why
        self._insert(request, tokens, settings)

    def remove(self, request: ServerRequest) -> int:
        """Returns the tokens that it counted for."""
        request.pending, tenant = False, request.params.tenant
        tokens, urgency = self._entries.pop(request)
        del self._by_urgency[urgency][request]
        if not self._by_urgency[urgency]:
            del self._by_urgency[urgency]
        self._tokens -= tokens
        self._tenant_requests[tenant] -= 1
        self._tenant_tokens[tenant] -= tokens
        if not self._tenant_requests[tenant]:
            del self._tenant_requests[tenant], self._tenant_tokens[tenant]
        return tokens

    def reprioritize(self, request: ServerRequest, settings: CoreSettings) -> None:
        self._insert(request, self.remove(request), settings)

    def _insert(self, request: ServerRequest, tokens: int, settings: CoreSettings) -> None:
        request.pending, urgency = True, settings.urgency(request.params.priority)
        self._entries[request] = (tokens, urgency)
        self._by_urgency.setdefault(urgency, {})[request] = None
        self._tokens += tokens
        self._tenant_requests[request.params.tenant] += 1
        self._tenant_tokens[request.params.tenant] += tokens

    def _to_shed(
        self, request: ServerRequest, tokens: int, settings: CoreSettings
    ) -> dict[ServerRequest, Status]:
        tenant, urgency = request.params.tenant, settings.urgency(request.params.priority)
        shed: dict[ServerRequest, Status] = {}
        for setting, total in (
            ("max_tenant_waiting_requests", self._tenant_requests[tenant] + 1),
            ("max_tenant_waiting_tokens", self._tenant_tokens[tenant] + tokens),
            ("max_waiting_requests", len(self) + 1),
            ("max_waiting_tokens", self._tokens + tokens),
        ):
            if total <= (limit := getattr(settings, setting)):
                continue
            flag = "--" + setting.replace("_", "-")
            status = overloaded(f"the queue is at its {flag} of {limit}; retry later")
            others = (other for other in self._less_urgent(urgency) if other not in shed)
            for other in chain(list(shed), others):
                if "tenant" not in setting or other.params.tenant == tenant:
                    shed.setdefault(other, status)
                    total -= self._entries[other][0] if setting.endswith("tokens") else 1
                    if total <= limit:
                        break
            else:
                raise Refusal(status)
        return shed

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
