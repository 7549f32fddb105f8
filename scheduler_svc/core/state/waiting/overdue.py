"""The overdue lane, which keeps any request from waiting for ever.

It is a guaranteed minimum, like the fair server of Linux: the longest waiters get a share of the
workers' time and room. They go before more urgent requests only while they are short of that
share, and otherwise have their own priority.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from baton.costs import StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Attempt, Request
from scheduler_svc.core.state.fleet import Fleet
from scheduler_svc.core.state.lifecycle import WAITING
from scheduler_svc.core.state.waiting.wait_clocks import WaitClocks


class _Budget:
    """A token bucket, in seconds of the whole cluster. It may go into debt."""

    def __init__(self) -> None:
        self.balance_s = inf

    def earn(self, seconds: float, share: float) -> None:
        self.balance_s = min(self.balance_s + share * seconds, share * tuning.OVERDUE_SAVINGS_S)

    def spend(self, seconds: float, most_debt_s: float) -> None:
        self.balance_s = max(self.balance_s - seconds, min(self.balance_s, -most_debt_s))


@dataclass(slots=True)
class _Member:
    # The length that its answer may reach before it loses its room to the lane's debt.
    turn_end: float = inf
    escalates_s: float = inf  # if it still waits by then


class OverdueLane:
    """Times each request's waits, and admits the longest waiters while it is short of its share.

    Waits add up over a request's life, so being started and displaced over and over is no way
    to starve either. A member stays one until it ends.
    """

    def __init__(self, settings: CoreSettings) -> None:
        self.settings = settings
        self.members: dict[Request, _Member] = {}
        self._time, self._room = _Budget(), _Budget()
        self._settled_s = 0.0
        self._next_settle_s = -inf
        self._prefillers = self._slots = self._kv_tokens = 1
        self._clocks = WaitClocks()

    def reconfigure(self, settings: CoreSettings) -> None:
        self.settings = settings
        self._clocks.reconsider()

    @property
    def _share(self) -> float:
        return max(self.settings.overdue_share, tuning.LEAST_OVERDUE_SHARE)

    @property
    def rests_until_s(self) -> float:
        """An empty lane has nothing to settle yet, and a large one is not settled at every plan."""
        if self.members:
            return self._next_settle_s
        return self._clocks.earliest_s + self.settings.max_wait_s

    def waited_s(self, request: Request, now_s: float) -> float:
        since = self._clocks.since.get(request)
        return now_s - since[0] if since else request.waited_s

    def track(self, request: Request, waiting: bool, now_s: float) -> None:
        if waiting == (request in self._clocks.since):
            return
        if waiting:
            self._clocks.start(request, now_s - request.waited_s)
        else:
            request.waited_s = now_s - self._clocks.stop(request)

    # Members

    def next_in(self) -> tuple[float, Request] | None:
        """When the longest waiter may join. With no room, None until a member ends."""
        if (head := self._longest_waiter()) is None or not self._has_room(head[1]):
            return None
        repaid_s = max(map(self._repaid_s, (self._time, self._room)))
        return max(head[0] + self.settings.max_wait_s, repaid_s), head[1]

    def next_change_s(self, now_s: float) -> float:
        """When a request may join, or a member gains precedence."""
        if now_s < self.rests_until_s:
            return self.rests_until_s
        repaid = (self._repaid_s(budget) for budget in (self._time, self._room) if self.members)
        times = [at_s for at_s in repaid if at_s > -inf]
        times += [each.escalates_s for r, each in self.members.items() if not r.escalated]
        return min([*times, next_in[0]] if (next_in := self.next_in()) else times, default=inf)

    def add(self, request: Request) -> None:
        request.in_lane = True
        self.members[request] = _Member()
        self._clocks.take_turn(request)

    def discard(self, request: Request) -> None:
        request.in_lane = request.promoted = request.protected = request.escalated = False
        if self.members.pop(request, None):
            self._clocks.reconsider(request.flow.tenant)

    def changes(self) -> Iterator[tuple[Request, bool, bool, bool]]:
        """The members whose `protected`, `promoted` or `escalated` must change, with all three."""
        has_time, now_s = self._time.balance_s >= 0, self._settled_s
        for request, member in self.members.items():
            due_s = min(member.escalates_s, now_s + self.settings.max_wait_s)
            member.escalates_s = due_s if request.state in WAITING else inf
            protected = len(request.output) < member.turn_end
            prefilled = bool(request.attempt and request.attempt.prefilled)
            flags = (protected, protected and (has_time or prefilled), now_s >= member.escalates_s)
            if flags != (request.protected, request.promoted, request.escalated):
                yield request, *flags

    def _longest_waiter(self) -> tuple[float, Request] | None:
        return self._clocks.first(self._settled_s - self.settings.max_wait_s, self._within_quota)

    def _within_quota(self, request: Request) -> bool:
        """The share holds within a tenant's quota too."""
        tenant = request.flow.tenant
        if not tenant.settings.kv_quota_tokens:
            return True
        own = [member.length for member in self.members if member.flow.tenant is tenant]
        return (
            not own
            or sum(own) + request.length <= self.settings.overdue_share * tenant.quota_tokens
        )

    def _has_room(self, request: Request) -> bool:
        if not self.members:
            return True
        share = self.settings.overdue_share
        return (
            len(self.members) + 1 <= share * self._slots
            and sum(r.length for r in (request, *self.members)) <= share * self._kv_tokens
        )

    # The share

    def settle(self, now_s: float, fleet: Fleet) -> None:
        """Earns the share of the time since the last call, and pays for the room held in it."""
        elapsed_s, self._settled_s = now_s - self._settled_s, now_s
        many = len(self.members) - tuning.PROMPTLY_SETTLED_MEMBERS
        self._next_settle_s = now_s + many * tuning.SETTLE_S_A_MEMBER
        self._prefillers, self._slots, self._kv_tokens = fleet.capacity
        had_room = self._room.balance_s >= 0
        # Room that a member may lose at any time serves it only while it writes tokens.
        held = [a for r in self.members if (a := r.attempt) and (r.protected or _writes(a))]
        if held:
            slots = sum(attempt.has_slot for attempt in held)
            kv_tokens = sum(attempt.blocks * attempt.worker.spec.block_tokens for attempt in held)
            used = max(slots / self._slots, kv_tokens / self._kv_tokens, *map(_quota_share, held))
            ahead = any(attempt.request.protected for attempt in held)
            self._spend(self._room, used * elapsed_s, ahead)
            for attempt in held:
                if share := attempt.worker.unreported_share(attempt):
                    self.charge_prefill(attempt.request, elapsed_s * share)
        self._time.earn(elapsed_s, self._share)
        self._room.earn(elapsed_s, self._share)
        if had_room != (self._room.balance_s >= 0):
            for request, member in self.members.items():
                member.turn_end = self._turn_end(request) if had_room else inf

    def charge_prefill(self, request: Request, worker_s: float) -> None:
        """Call it for any prompt. An overdue queue that drains by itself needs no precedence."""
        if request.in_lane or self._drains_by_itself(request):
            self._spend(self._time, worker_s / self._prefillers, request.promoted)

    def _drains_by_itself(self, request: Request) -> bool:
        if request.waited_s < self.settings.max_wait_s or request.preemptions:
            return False
        head = self._longest_waiter()
        oldest = head is None or request.arrival_s <= head[1].arrival_s
        return oldest and all(
            member.attempt and member.attempt.prefilled for member in self.members
        )

    def _spend(self, budget: _Budget, seconds: float, ahead: bool) -> None:
        """What it took `ahead` of others is repaid in full, and the rest within `max_wait_s`."""
        budget.spend(seconds, inf if ahead else self._share * self.settings.max_wait_s)

    def _repaid_s(self, budget: _Budget) -> float:
        """A microsecond late, so that rounding leaves no debt."""
        debt_s = -budget.balance_s
        return self._settled_s + debt_s / self._share + 1e-6 if debt_s > 0 else -inf

    def _turn_end(self, request: Request) -> int:
        """One that has room decodes for at least as long as giving it up and returning takes."""
        if not (request.attempt and request.attempt.blocks):
            return 0
        worker, length = request.attempt.worker, request.length
        restart_ms = worker.timing.prefill_ms(0, length)
        if worker.spec.host_blocks >= worker.blocks_for(length):
            restart_ms = min(restart_ms, 2 * worker.timing.host.ms(length))
        steps = int(restart_ms / worker.timing.step_ms(StepShape(1, length)))
        return len(request.output) + max(steps, self.settings.grant_tokens)


def _quota_share(attempt: Attempt) -> float:
    request = attempt.request
    return request.length / request.flow.tenant.quota_tokens


def _writes(attempt: Attempt) -> bool:
    return attempt.prefilled and attempt.granted >= attempt.request.length
