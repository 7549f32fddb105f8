"""The overdue lane, which keeps any request from waiting for ever."""

from collections.abc import Sequence

from sortedcontainers import SortedList

from scheduler_svc.core.request import Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.tenants import Tenant
from scheduler_svc.core.worker import Worker


class Lane:
    """Times each request's waits, and admits the longest waiters while there is room.

    Waits add up over a request's life, so being started and displaced over and over is no way
    to starve either. A member stays one until it ends.
    """

    def __init__(self, settings: CoreSettings) -> None:
        self.settings = settings
        self.members: dict[Request, int] = {}  # with the KV tokens that each counts for
        self._tokens = 0
        self._since: dict[Request, tuple[float, Tenant | None]] = {}
        # Waiters by when one unbroken wait would have begun. A tenant with a quota has its own
        # list, which can be passed over as a whole.
        self._clocks: dict[Tenant | None, SortedList[tuple[float, int, Request]]] = {}

    def track(self, request: Request, waiting: bool, now_s: float) -> None:
        if waiting == (request in self._since):
            return
        if waiting:
            tenant = request.flow.tenant
            since_s, group = (
                now_s - request.waited_s,
                tenant if tenant.settings.kv_quota_tokens else None,
            )
            self._since[request] = (since_s, group)
            if group not in self._clocks:
                self._clocks[group] = SortedList()
            self._clocks[group].add((since_s, request.serial, request))
        else:
            since_s, group = self._since.pop(request)
            self._clocks[group].remove((since_s, request.serial, request))
            if group and not self._clocks[group]:
                del self._clocks[group]
            request.waited_s = now_s - since_s

    def next_in(self, workers: Sequence[Worker]) -> tuple[float, Request] | None:
        """When the longest waiter may join. With no room, None until a member ends."""
        heads = [clocks[0] for clocks in self._clocks.values() if clocks]
        for since_s, _, request in sorted(heads):
            # One member is enough to wait for a tenant's quota. More would only fill the lane.
            tenant = request.flow.tenant
            if tenant.has_quota_for(request) or all(
                m.flow.tenant is not tenant for m in self.members
            ):
                due_s = since_s + self.settings.max_wait_s
                return (due_s, request) if self._has_room(request, workers) else None
        return None

    def add(self, request: Request) -> None:
        request.overdue = True
        self.members[request] = self._tokens_of(request)
        self._tokens += self.members[request]

    def discard(self, request: Request) -> None:
        request.overdue = False
        self._tokens -= self.members.pop(request, 0)

    def _tokens_of(self, request: Request) -> int:
        return min(request.limit, request.length + self.settings.reserve_clip_tokens)

    def _has_room(self, request: Request, workers: Sequence[Worker]) -> bool:
        if not self.members:
            return True
        share = self.settings.overdue_share
        slots = sum(worker.spec.max_sequences for worker in workers)
        tokens = sum(worker.spec.kv_blocks * worker.spec.block_tokens for worker in workers)
        return (
            len(self.members) + 1 <= share * slots
            and self._tokens + self._tokens_of(request) <= share * tokens
        )
