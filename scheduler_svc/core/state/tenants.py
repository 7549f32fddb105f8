"""Tenants: their fair shares within a priority, their KV quotas, and what they have waiting."""

from bisect import bisect_left, insort
from itertools import count

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.flows import Backlog, Tenant, TenantFlow


def backlog_tokens(request: Request) -> int:
    return request.prompt_tokens + request.extra_tokens


class Tenants:
    """Keeps a tenant, and a flow, only while it has live requests."""

    def __init__(self, settings: CoreSettings) -> None:
        self.backlog = Backlog()
        self.charges: dict[Tenant, dict[Request, int]] = {}  # the KV tokens that each one holds
        self.over_quota: dict[Tenant, None] = {}
        self._settings = settings
        self._tenants: dict[str, Tenant] = {}
        self._serials = count()
        # For each urgency, the `served` that a flow had when its turn last came.
        self._virtual_time: dict[int, float] = {}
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

    # Quotas

    def quota_short(self, request: Request) -> float:
        """What it lacks to start. A lone request fits, in case the quota was lowered meanwhile."""
        tenant = request.flow.tenant
        if request in self.charges[tenant] or not self.charges[tenant]:
            return 0
        return tenant.kv_tokens + self._charge_for(request) - tenant.quota_tokens

    def _charge_for(self, request: Request) -> int:
        """Its tokens and its next grant. A passthrough cannot yield later, so it pays ahead."""
        tokens = request.length + self._settings.grant_tokens
        if request.ties:
            answer_tokens = request.max_tokens or self._settings.reserve_clip_tokens
            tokens = max(tokens, request.prompt_tokens + answer_tokens)
        return min(tokens, request.limit)

    def charge(self, request: Request, holding: bool) -> None:
        """Call it when a request takes KV, is granted more, or gives it up."""
        tenant = request.flow.tenant
        charges = self.charges[tenant]
        tenant.kv_tokens -= charges.pop(request, 0)
        if holding:
            charges[request] = self._charge_for(request)
            tenant.kv_tokens += charges[request]
        self._check_quota(tenant)

    def _check_quota(self, tenant: Tenant) -> None:
        if tenant.kv_tokens > tenant.quota_tokens:
            self.over_quota[tenant] = None
        else:
            self.over_quota.pop(tenant, None)

    # Shares

    def enter(self, request: Request) -> None:
        request.urgency = self._settings.urgency(request.priority)
        flow = request.flow = self._flow_of(request)
        flow.requests += 1
        if not flow.unstarted:  # being idle banks no credit
            flow.served = max(flow.served, self._virtual_time.get(flow.urgency, 0.0))
        if not request.started:
            self._count_unstarted(request, 1)

    def start(self, request: Request) -> None:
        if not request.started:
            request.started = True
            self._count_unstarted(request, -1)
            if not request.in_lane:
                before = self._virtual_time.get(request.urgency, 0.0)
                self._virtual_time[request.urgency] = max(before, request.flow.served)

    def exit(self, request: Request) -> None:
        if not request.started:
            self._count_unstarted(request, -1)
        self.charge(request, False)
        self._leave(request.flow)

    def change_priority(self, request: Request, priority: int) -> None:
        holding = request in self.charges[request.flow.tenant]
        self.exit(request)
        request.priority = priority
        self.enter(request)
        self.charge(request, holding)

    def resize(self, request: Request, prompt_tokens: int) -> None:
        """For a request that has not started."""
        self._count_unstarted(request, -1)
        request.prompt_tokens = prompt_tokens
        self._count_unstarted(request, 1)

    def _flow_of(self, request: Request) -> TenantFlow:
        name, urgency = request.tenant, request.urgency
        if name not in self._tenants:
            self._tenants[name] = Tenant(name, self._settings.tenant(name))
            self.charges[self._tenants[name]] = {}
        tenant = self._tenants[name]
        if urgency not in tenant.flows:
            cost, serial = 1 / tenant.settings.weight, next(self._serials)
            tenant.flows[urgency] = TenantFlow(urgency, serial, tenant=tenant, token_cost=cost)
            insort(tenant.urgencies, urgency)
            self._flows_at[urgency] = self._flows_at.get(urgency, 0) + 1
        return tenant.flows[urgency]

    def _leave(self, flow: TenantFlow) -> None:
        flow.requests -= 1
        if flow.requests:
            return
        del flow.tenant.flows[flow.urgency]
        del flow.tenant.urgencies[bisect_left(flow.tenant.urgencies, flow.urgency)]
        if not flow.tenant.flows:
            del self._tenants[flow.tenant.name], self.charges[flow.tenant]
        self._flows_at[flow.urgency] -= 1
        if not self._flows_at[flow.urgency]:
            del self._flows_at[flow.urgency]
            self._virtual_time.pop(flow.urgency, None)

    def _count_unstarted(self, request: Request, sign: int) -> None:
        request.flow.unstarted += sign
        if not request.owner:  # which no limit could refuse
            request.flow.tenant.backlog.add(backlog_tokens(request), sign)
            self.backlog.add(backlog_tokens(request), sign)
