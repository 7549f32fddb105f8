"""Picks where a long prompt's KV is sent ahead, chunk by chunk, while the rest is computed.

The blocks go into the prefix cache of the worker that is likely to decode it. So they reserve
nothing, and any request that is more urgent or ready first simply takes their room.
"""

from scheduler_svc.core.placement import eligibility, score, shortlist
from scheduler_svc.core.state.entities import Attempt, Health, Worker
from scheduler_svc.core.state.view import Candidate, ClusterView


def choose_target(view: ClusterView, attempt: Attempt) -> Worker | None:
    """The one that it has, or else where it would be handed off to if it were done now."""
    request, fleet, target = attempt.request, view.fleet, attempt.prefetch_target
    if target and target in fleet and target.health is Health.HEALTHY:
        return target
    candidates = shortlist.likeliest(view, request, eligibility.destinations(fleet, attempt))
    if fleet.may_stay(attempt):
        candidates.append(Candidate.of(request, attempt.worker, decodes=True))
    candidates = [c for c in candidates if c.worker.free_slots and c.blocks <= c.worker.free_blocks]
    if not candidates:
        return None
    target = score.best(score.own_role_first(score.add_costs(view, request, candidates))).worker
    return target if target is not attempt.worker and target.spec.can_prefetch else None
