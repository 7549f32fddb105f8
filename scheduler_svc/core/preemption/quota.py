"""Keeps each tenant within its KV quota, by preempting its own requests."""

from scheduler_svc.core.preemption import victims
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.reasons import Displaced, Mode, Preempted
from scheduler_svc.core.state.scheduler_state import SchedulerState


def make_room(state: SchedulerState, winner: Request) -> bool:
    """Whether it fits, after any of the tenant's less urgent requests that it takes are dropped."""
    if (short_tokens := state.tenants.quota_short(winner)) <= 0:
        return True
    charges = state.tenants.charges[winner.flow.tenant]
    cutoff = state.settings.preemptible_above(winner.preemptor_priority)
    preemptible = [r for r in charges if r.victim_priority > cutoff and not r.tied]
    preemptible.sort(key=lambda request: (-request.victim_priority, request.length))
    chosen = victims.for_quota(preemptible, charges, short_tokens)
    if sum(charges[victim] for victim in chosen) < short_tokens or not _can_drop(state, chosen):
        return False
    winner.record(state.now_s, Displaced(tuple(victim.ref() for victim in chosen), 0))
    _drop(state, chosen, winner, short_tokens, for_growth=False)
    return True


def enforce(state: SchedulerState) -> None:
    """When answers outgrow a quota, the last in the order yield. The first never does."""
    for tenant in list(state.tenants.over_quota):
        charges, short_tokens = (
            state.tenants.charges[tenant],
            tenant.kv_tokens - tenant.quota_tokens,
        )
        first, *others = sorted(charges, key=Request.rank_as_holder)
        chosen = victims.for_quota((r for r in others[::-1] if not r.tied), charges, short_tokens)
        if _can_drop(state, chosen):
            _drop(state, chosen, first, short_tokens, for_growth=True)


def _can_drop(state: SchedulerState, chosen: list[Request]) -> bool:
    return state.next.can_evict(request.attempt for request in chosen if request.attempt)


def _drop(
    state: SchedulerState, chosen: list[Request], winner: Request, short: float, for_growth: bool
) -> None:
    for victim in chosen:
        reason = None
        if victim.attempt:
            worker = victim.attempt.worker
            blocks = worker.blocks_for(int(short))
            reason = Preempted(Mode.RECOMPUTE, winner.ref(), blocks, {}, for_growth, worker.name)
            state.count_preemption(victim, reason)
        state.requeue(victim, reason)
