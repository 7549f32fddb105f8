"""The score of a server for a prompt that it would also answer."""

from baton.costs import StepShape
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.view import Candidate, ClusterView, recent_slack


def answer_time(view: ClusterView, request: Request, candidate: Candidate) -> float:
    """What the server's load adds to the first steps of its answer, which cannot move later.

    Without it, a shared system prompt would draw every request to one server.
    """
    worker = candidate.worker
    if worker.stepped or not (candidate.prefills and candidate.decodes):
        return 0.0
    shape, timing = recent_slack(worker, view.now_s).shape, worker.timing
    step_ms = timing.step_ms(StepShape(shape.decodes + 1, shape.context_tokens + request.length))
    load = worker.slots_used / worker.spec.max_sequences
    added_ms = step_ms * (1 + load) - timing.step_ms(StepShape(1, request.length))
    return added_ms * view.settings.grant_tokens
