"""Tenants: their fair shares within a priority, their KV quotas, and what they have waiting."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import count
from math import inf

from scheduler_svc.core.request import Request
from scheduler_svc.core.settings import CoreSettings, TenantSettings


@dataclass(slots=True)
class Backlog:
    """Requests that have not started, which is what the queue limits count."""

    requests: int = 0
    tokens: int = 0

    @staticmethod
    def tokens_of(request: Request) -> int:
        return request.prompt_tokens + request.extra_tokens

    def add(self, request: Request, sign: int) -> None:
        self.requests += sign
        self.tokens += sign * self.tokens_of(request)


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    settings: TenantSettings
    grant_tokens: int
    flows: dict[int, Flow] = field(default_factory=dict)  # by urgency
    backlog: Backlog = field(default_factory=Backlog)
    charges: dict[Request, int] = field(default_factory=dict)  # the KV that each holds
    kv_tokens: int = 0

    @property
    def spare_tokens(self) -> float:
        return (self.settings.kv_quota_tokens or inf) - self.kv_tokens

    def charge_for(self, request: Request) -> int:
        """Its tokens, and those of its next grant."""
        return min(request.length + self.grant_tokens, request.limit)

    def quota_short(self, request: Request, kept_tokens: int = 0) -> float:
        """What it lacks to start, if `kept_tokens` of the spare quota are for others.

        A lone request always fits, in case the quota was lowered after it was accepted.
        """
        if request in self.charges or not (self.charges or kept_tokens):
            return 0
        spare = self.spare_tokens
        return self.charge_for(request) - spare + min(kept_tokens, max(0, spare))


@dataclass(slots=True, eq=False)
class Flow:
    """One tenant's requests at one priority. The flow with the least `served` goes first."""

    tenant: Tenant
    urgency: int
    serial: int
    token_cost: float
    served: float = 0.0  # tokens computed for it, over its weight
    requests: int = 0
    unstarted: int = 0


class Tenants:
    """Keeps a tenant, and a flow, only while it has live requests."""

    def __init__(self, settings: CoreSettings) -> None:
        self.backlog = Backlog()
        self.over_quota: dict[Tenant, None] = {}
        self._settings = settings
        self._tenants: dict[str, Tenant] = {}
        self._serials = count()
        # For each urgency, the share that a flow had when its turn last came.
        self._par: dict[int, float] = {}
        self._flows_at: dict[int, int] = {}

    def find(self, name: str) -> Tenant | None:
        return self._tenants.get(name)

    def reconfigure(self, settings: CoreSettings) -> None:
        self._settings = settings
        for tenant in self._tenants.values():
            tenant.settings = settings.tenant(tenant.name)
            for flow in tenant.flows.values():
                flow.token_cost = 1 / tenant.settings.weight
            self._check_quota(tenant)

    def charge(self, request: Request, holding: bool) -> None:
        """Call it when a request takes KV, is granted more, or gives it up."""
        tenant = request.flow.tenant
        tenant.kv_tokens -= tenant.charges.pop(request, 0)
        if holding:
            tenant.charges[request] = tokens = tenant.charge_for(request)
            tenant.kv_tokens += tokens
        self._check_quota(tenant)

    def _check_quota(self, tenant: Tenant) -> None:
        if tenant.spare_tokens < 0:
            self.over_quota[tenant] = None
        else:
            self.over_quota.pop(tenant, None)

    def enter(self, request: Request) -> None:
        request.urgency = self._settings.urgency(request.priority)
        flow = request.flow = self._flow_of(request)
        flow.requests += 1
        if not flow.unstarted:  # being idle banks no credit
            flow.served = max(flow.served, self._par.get(flow.urgency, 0.0))
        if not request.started:
            self._count_unstarted(request, 1)

    def start(self, request: Request) -> None:
        if not request.started:
            request.started = True
            self._count_unstarted(request, -1)
            if not request.overdue:
                par = self._par.get(request.urgency, 0.0)
                self._par[request.urgency] = max(par, request.flow.served)

    def exit(self, request: Request) -> None:
        if not request.started:
            self._count_unstarted(request, -1)
        self.charge(request, False)
        self._leave(request.flow)

    def change_priority(self, request: Request, priority: int) -> None:
        holding = request in request.flow.tenant.charges
        self.exit(request)
        request.priority = priority
        self.enter(request)
        self.charge(request, holding)

    def resize(self, request: Request, prompt_tokens: int) -> None:
        """For a request that has not started."""
        self._count_unstarted(request, -1)
        request.prompt_tokens = prompt_tokens
        self._count_unstarted(request, 1)

    def _flow_of(self, request: Request) -> Flow:
        name, urgency = request.tenant, request.urgency
        if name not in self._tenants:
            self._tenants[name] = Tenant(
                name, self._settings.tenant(name), self._settings.grant_tokens
            )
        tenant = self._tenants[name]
        if urgency not in tenant.flows:
            token_cost = 1 / tenant.settings.weight
            tenant.flows[urgency] = Flow(tenant, urgency, next(self._serials), token_cost)
            self._flows_at[urgency] = self._flows_at.get(urgency, 0) + 1
        return tenant.flows[urgency]

    def _leave(self, flow: Flow) -> None:
        flow.requests -= 1
        if flow.requests:
            return
        del flow.tenant.flows[flow.urgency]
        if not flow.tenant.flows:
            del self._tenants[flow.tenant.name]
        self._flows_at[flow.urgency] -= 1
        if not self._flows_at[flow.urgency]:
            del self._flows_at[flow.urgency]
            self._par.pop(flow.urgency, None)

    def _count_unstarted(self, request: Request, sign: int) -> None:
        request.flow.unstarted += sign
        if not request.home:  # which no limit could refuse
            request.flow.tenant.backlog.add(request, sign)
            self.backlog.add(request, sign)
