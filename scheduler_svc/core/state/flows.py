"""A tenant and its flows. `Tenants` keeps their counts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from baton.fair_queue import Flow
from scheduler_svc.core.settings import TenantSettings


@dataclass(slots=True)
class Backlog:
    """Requests that have not started, which is what the queue limits count."""

    requests: int = 0
    tokens: int = 0

    def add(self, tokens: int, sign: int) -> None:
        self.requests += sign
        self.tokens += sign * tokens


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    settings: TenantSettings
    flows: dict[int, "TenantFlow"] = field(default_factory=dict)  # by urgency
    urgencies: list[int] = field(default_factory=list)  # of those, sorted
    backlog: Backlog = field(default_factory=Backlog)
    kv_tokens: int = 0  # held, against its quota

    @property
    def quota_tokens(self) -> float:
        return self.settings.kv_quota_tokens or inf

    def least_urgent_first(self) -> Iterator["TenantFlow"]:
        return map(self.flows.__getitem__, reversed(self.urgencies))


@dataclass(slots=True, eq=False, kw_only=True)
class TenantFlow(Flow):
    tenant: Tenant
    token_cost: float  # what a token adds to `served`
    requests: int = 0
    unstarted: int = 0

    def serve(self, tokens: int) -> None:
        self.served += tokens * self.token_cost
