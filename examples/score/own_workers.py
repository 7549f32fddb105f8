"""A score of your own. Install this folder beside Baton, and pass `--score own-workers`."""

from scheduler_svc.core.placement.scores import Candidate, ClusterView, Request


def own_workers(view: ClusterView, request: Request, candidate: Candidate) -> float:
    """Keeps a tenant on the workers named after it, unless another would be 200 ms quicker."""
    return 0.0 if candidate.worker.name.startswith(f"{request.tenant}-") else 200.0
