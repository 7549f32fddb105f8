"""Where requests wait until their model is known and their text has become tokens."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from itertools import chain, islice

from sortedcontainers import SortedDict

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.errors import Ending, Refusal, overloaded
from scheduler_svc.server.job import Job
from scheduler_svc.server.validation import Ask, prompt_bytes

_BYTES_PER_TOKEN = 4
_SEARCH_JOBS = 4096


def weight_tokens(job: Job) -> int:
    """Its size in tokens, estimated if it is still text."""
    return prompt_bytes(job.prompt) // _BYTES_PER_TOKEN + extra_tokens(job.ask) + 1


def extra_tokens(ask: Ask) -> int:
    """The memory that a request takes beside its prompt."""
    resumed = len(ask.resume.token_ids) if ask.resume else 0
    data_bytes = sum(len(data) for _, _, data in ask.encoder_spans)
    stop_bytes = sum(len(stop.encode()) for stop in ask.stop)
    return (data_bytes + stop_bytes) // _BYTES_PER_TOKEN + len(ask.stop_token_ids) + resumed


class Lobby:
    """It has the same limits as the core's queue, which its requests are bound for."""

    def __init__(self, settings: CoreSettings, end: Callable[[Job, Ending], None]) -> None:
        self.settings = settings
        self._end = end
        self._entries: dict[Job, tuple[int, int]] = {}  # with its weight and its urgency
        self._by_urgency = SortedDict[int, dict[Job, None]]()
        self._tokens = 0
        self._tenant_requests: Counter[str] = Counter()
        self._tenant_tokens: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._entries)

    def add(self, job: Job, why: str) -> None:
        """Refuses less urgent requests if that makes room. Otherwise raises Refusal."""
        tenant, tokens = job.ask.tenant, weight_tokens(job)
        for other, ending in self._in_the_way(job, tokens).items():
            self._end(other, ending)
        job.lobby, job.lobby_wait = self, why
        self._file(job, tokens)
        self._tokens += tokens
        self._tenant_requests[tenant] += 1
        self._tenant_tokens[tenant] += tokens

    def remove(self, job: Job) -> None:
        tenant, tokens = job.ask.tenant, self._unfile(job)
        job.lobby = None
        self._tokens -= tokens
        self._tenant_requests[tenant] -= 1
        self._tenant_tokens[tenant] -= tokens
        if not self._tenant_requests[tenant]:
            del self._tenant_requests[tenant], self._tenant_tokens[tenant]

    def refile(self, job: Job) -> None:
        """Follows a change of priority."""
        self._file(job, self._unfile(job))

    def _file(self, job: Job, tokens: int) -> None:
        urgency = self.settings.urgency(job.ask.priority)
        self._entries[job] = (tokens, urgency)
        self._by_urgency.setdefault(urgency, {})[job] = None

    def _unfile(self, job: Job) -> int:
        tokens, urgency = self._entries.pop(job)
        del self._by_urgency[urgency][job]
        if not self._by_urgency[urgency]:
            del self._by_urgency[urgency]
        return tokens

    def _in_the_way(self, job: Job, tokens: int) -> dict[Job, Ending]:
        tenant = job.ask.tenant
        refused: dict[Job, Ending] = {}
        for setting, total in (
            ("max_tenant_waiting_requests", self._tenant_requests[tenant] + 1),
            ("max_tenant_waiting_tokens", self._tenant_tokens[tenant] + tokens),
            ("max_waiting_requests", len(self) + 1),
            ("max_waiting_tokens", self._tokens + tokens),
        ):
            if total <= (limit := getattr(self.settings, setting)):
                continue
            flag = "--" + setting.replace("_", "-")
            ending = overloaded(f"the queue is at its {flag} of {limit}; retry later")
            for other in chain(list(refused), self._less_urgent(job, refused)):
                if "tenant" not in setting or other.ask.tenant == tenant:
                    refused.setdefault(other, ending)
                    total -= self._entries[other][0] if setting.endswith("tokens") else 1
                    if total <= limit:
                        break
            else:
                raise Refusal(ending)
        return refused

    def _less_urgent(self, job: Job, taken: Container[Job]) -> Iterator[Job]:
        """The last in the order first, and resumed answers after all the others."""
        urgency = self.settings.urgency(job.ask.priority)
        levels = self._by_urgency.irange(minimum=urgency + 1, reverse=True)
        jobs = (other for level in levels for other in reversed(self._by_urgency[level]))
        resumed = []
        for other in islice(jobs, _SEARCH_JOBS):
            if other in taken:
                continue
            if other.output_tokens:
                resumed.append(other)
            else:
                yield other
        yield from resumed
