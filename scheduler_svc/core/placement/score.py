"""Score: ranks the workers that passed the filter. The scores themselves are in `scores/`."""

from scheduler_svc.core.messages import Role
from scheduler_svc.core.placement.affinity import spread_common_prefix
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.request import Rank
from scheduler_svc.core.state.view import Candidate, ClusterView


def score(view: ClusterView, request: Request, candidates: list[Candidate]) -> list[Candidate]:
    """Fills in the candidates. A prompt that no worker could begin yet needs no costs."""
    if request.attempt:
        return add_costs(view, request, candidates) if request.attempt.prefilled else candidates
    rank = request.rank()
    for candidate in candidates:
        worker = candidate.worker
        candidate.ahead = _prompts_ahead(worker, rank)
        candidate.lent = worker.role is Role.DECODE
        candidate.wants_prompt = worker.wants_prompt(request, candidate.ahead, view.now_s)
    if any(candidate.wants_prompt for candidate in candidates):
        add_costs(view, request, candidates)
    return candidates


def add_costs(view: ClusterView, request: Request, candidates: list[Candidate]) -> list[Candidate]:
    for each in view.scores:
        for candidate in candidates:
            candidate.cost_ms += each(view, request, candidate)
    if len(candidates) > 1 and candidates[0].worker.server_cache and not request.attempt:
        spread_common_prefix(request, candidates)
    return candidates


def own_role_first(candidates: list[Candidate]) -> list[Candidate]:
    """Workers are lent only when those of the right role are all full or behind."""
    own = [candidate for candidate in candidates if not candidate.lent]
    return candidates if all(candidate.behind for candidate in own) else own


def best(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda each: (each.cost_ms, each.worker.kv.used))


def _prompts_ahead(worker: Worker, rank: Rank) -> list[Request]:
    prompts = [a.request for a in worker.prefilling if a.ordered < a.request.length]
    if worker.reservations:
        prompts += [r for r in worker.reservations if not (r.attempt and r.attempt.prefilled)]
    return [other for other in prompts if other.rank() < rank]
