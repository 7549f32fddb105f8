"""Where requests wait until their model is known and their text has become tokens."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import chain, islice

from sortedcontainers import SortedDict

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.errors import Refusal, Status, overloaded
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.rpc.validation import RequestParams, prompt_bytes

_BYTES_PER_TOKEN = 4
_SEARCH_REQUESTS = 4096


def weight_tokens(request: ServerRequest) -> int:
    """Its size in tokens, estimated if it is still text."""
    return prompt_bytes(request.prompt) // _BYTES_PER_TOKEN + extra_tokens(request.params) + 1


def extra_tokens(params: RequestParams) -> int:
    """The memory that a request takes beside its prompt."""
    resumed = len(params.resume.token_ids) if params.resume else 0
    data_bytes = sum(len(data) for _, _, data in params.encoder_spans)
    stop_bytes = sum(len(stop.encode()) for stop in params.stop)
    return (data_bytes + stop_bytes) // _BYTES_PER_TOKEN + len(params.stop_token_ids) + resumed


class PendingRequests:
    """It has the same limits as the core's queue, which its requests are bound for."""

    def __init__(
        self, settings: CoreSettings, end: Callable[[ServerRequest, Status], None]
    ) -> None:
        self.settings = settings
        self._end = end
        self._entries: dict[ServerRequest, tuple[int, int]] = {}  # with its weight and its urgency
        self._by_urgency = SortedDict[int, dict[ServerRequest, None]]()
        self._tokens = 0
        self._tenant_requests: Counter[str] = Counter()
        self._tenant_tokens: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[ServerRequest]:
        return iter(self._entries)

    def add(self, request: ServerRequest, why: str) -> None:
        """Refuses less urgent requests if that makes room. Otherwise raises Refusal."""
        tenant, tokens = request.params.tenant, weight_tokens(request)
        for other, status in self._in_the_way(request, tokens).items():
            self._end(other, status)
        request.pending, request.pending_reason = self, why
        self._file(request, tokens)
        self._tokens += tokens
        self._tenant_requests[tenant] += 1
        self._tenant_tokens[tenant] += tokens

    def remove(self, request: ServerRequest) -> None:
        tenant, tokens = request.params.tenant, self._unfile(request)
        request.pending = None
        self._tokens -= tokens
        self._tenant_requests[tenant] -= 1
        self._tenant_tokens[tenant] -= tokens
        if not self._tenant_requests[tenant]:
            del self._tenant_requests[tenant], self._tenant_tokens[tenant]

    def refile(self, request: ServerRequest) -> None:
        """Follows a change of priority."""
        self._file(request, self._unfile(request))

    def _file(self, request: ServerRequest, tokens: int) -> None:
        urgency = self.settings.urgency(request.params.priority)
        self._entries[request] = (tokens, urgency)
        self._by_urgency.setdefault(urgency, {})[request] = None

    def _unfile(self, request: ServerRequest) -> int:
        tokens, urgency = self._entries.pop(request)
        del self._by_urgency[urgency][request]
        if not self._by_urgency[urgency]:
            del self._by_urgency[urgency]
        return tokens

    def _in_the_way(self, request: ServerRequest, tokens: int) -> dict[ServerRequest, Status]:
        tenant = request.params.tenant
        refused: dict[ServerRequest, Status] = {}
        for setting, total in (
            ("max_tenant_waiting_requests", self._tenant_requests[tenant] + 1),
            ("max_tenant_waiting_tokens", self._tenant_tokens[tenant] + tokens),
            ("max_waiting_requests", len(self) + 1),
            ("max_waiting_tokens", self._tokens + tokens),
        ):
            if total <= (limit := getattr(self.settings, setting)):
                continue
            flag = "--" + setting.replace("_", "-")
            status = overloaded(f"the queue is at its {flag} of {limit}; retry later")
            for other in chain(list(refused), self._less_urgent(request, refused)):
                if "tenant" not in setting or other.params.tenant == tenant:
                    refused.setdefault(other, status)
                    total -= self._entries[other][0] if setting.endswith("tokens") else 1
                    if total <= limit:
                        break
            else:
                raise Refusal(status)
        return refused

    def _less_urgent(
        self, request: ServerRequest, taken: Container[ServerRequest]
    ) -> Iterator[ServerRequest]:
        """The last in the order first, and resumed answers after all the others."""
        urgency = self.settings.urgency(request.params.priority)
        levels = self._by_urgency.irange(minimum=urgency + 1, reverse=True)
        requests = (other for level in levels for other in reversed(self._by_urgency[level]))
        resumed = []
        for other in islice(requests, _SEARCH_REQUESTS):
            if other in taken:
                continue
            if other.output_tokens:
                resumed.append(other)
            else:
                yield other
        yield from resumed
