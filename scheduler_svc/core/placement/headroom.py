"""The part of the filter that keeps some of a server's room from work that cannot be preempted."""

from math import ceil

from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.view import Candidate, ClusterView


def applies(view: ClusterView, request: Request, candidate: Candidate) -> bool:
    """Whether it would be pinned there, while requests that could displace it are expected."""
    pinned = candidate.decodes and candidate.worker.pins(request)
    return pinned and view.settings.pinned_headroom > 0 and request.urgency > _cutoff(view)


def is_lacking(view: ClusterView, request: Request, candidate: Candidate) -> bool:
    """One such request always fits, or a small server would serve none."""
    worker, cutoff, share = candidate.worker, _cutoff(view), view.settings.pinned_headroom
    placed = [attempt for attempt in worker.pinning if attempt.request.urgency > cutoff]
    coming = [
        (other, reservation.blocks)
        for other, reservation in worker.reservations.items()
        if reservation.decodes and worker.pins(other) and other.urgency > cutoff
    ]
    if not (placed or coming):
        return False
    holdings = [(a.request, a.blocks) for a in placed] + coming + [(request, candidate.blocks)]
    slots, blocks = worker.spec.max_sequences, worker.spec.kv_blocks
    expected_blocks = sum(_expected_blocks(worker, *holding) for holding in holdings)
    return len(holdings) > slots - ceil(share * slots) or expected_blocks > (1 - share) * blocks


def _cutoff(view: ClusterView) -> float:
    return view.settings.preemptible_above(view.urgency.most(view.now_s))


def _expected_blocks(worker: Worker, request: Request, blocks: int) -> float:
    growth = worker.growth
    tokens = growth.tokens_to_go(request.limit, worker.next_grant(request), certain=False)
    return blocks + growth.ratio * tokens / worker.spec.block_tokens
