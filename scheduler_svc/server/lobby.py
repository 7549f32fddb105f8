"""Where requests wait until their model is known and their text has become tokens."""

from collections import Counter
from collections.abc import Iterator

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.errors import Refusal, overloaded
from scheduler_svc.server.job import Job
from scheduler_svc.server.validation import prompt_bytes

_BYTES_PER_TOKEN = 4


def weight_tokens(job: Job) -> int:
    """Its size in tokens, estimated if it is still text."""
    resumed = len(job.ask.resume.token_ids) if job.ask.resume else 0
    encoded = sum(len(data) for _, _, data in job.ask.encoder_spans)
    return (prompt_bytes(job.prompt) + encoded) // _BYTES_PER_TOKEN + resumed + 1


class Lobby:
    """It has the same limits as the core's queue, which its requests are bound for."""

    def __init__(self, settings: CoreSettings) -> None:
        self.settings = settings
        self._weights: dict[Job, int] = {}
        self._tokens = 0
        self._tenant_requests: Counter[str] = Counter()
        self._tenant_tokens: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._weights)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._weights)

    def add(self, job: Job, why: str) -> None:
        """Raises Refusal."""
        tenant, tokens = job.ask.tenant, weight_tokens(job)
        for setting, total in (
            ("max_waiting_requests", len(self) + 1),
            ("max_waiting_tokens", self._tokens + tokens),
            ("max_tenant_waiting_requests", self._tenant_requests[tenant] + 1),
            ("max_tenant_waiting_tokens", self._tenant_tokens[tenant] + tokens),
        ):
            if total > (limit := getattr(self.settings, setting)):
                flag = "--" + setting.replace("_", "-")
                raise Refusal(overloaded(f"the queue is at its {flag} of {limit}; retry later"))
        job.lobby, job.lobby_wait = self, why
        self._weights[job] = tokens
        self._tokens += tokens
        self._tenant_requests[tenant] += 1
        self._tenant_tokens[tenant] += tokens

    def remove(self, job: Job) -> None:
        tenant, tokens = job.ask.tenant, self._weights.pop(job)
        job.lobby = None
        self._tokens -= tokens
        self._tenant_requests[tenant] -= 1
        self._tenant_tokens[tenant] -= tokens
        if not self._tenant_requests[tenant]:
            del self._tenant_requests[tenant], self._tenant_tokens[tenant]
