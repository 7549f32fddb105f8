"""The score of a server for a prompt that it would also answer."""

from baton.costs import StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.view import Candidate, ClusterView


def answer_time(view: ClusterView, request: Request, candidate: Candidate) -> float:
    """What the server's load adds to the answer's first steps, as far as that load is foreseeable.

    A server that has been busy may soon get another turn, so it counts as having up to one more
    sequence. That spreads conversations even when they come one at a time.
    """
    worker = candidate.worker
    if worker.server_cache is None or not candidate.prefills:
        return 0.0
    timing, length = worker.timing, request.length
    alone_ms = timing.step_ms(StepShape(1, length))
    recent = worker.server_cache.recent_requests(view.now_s)
    one_more_ms = timing.step_ms(StepShape(2, length)) - alone_ms
    added_ms = one_more_ms * recent / (recent + 1)
    if candidate.decodes:
        context_tokens = worker.kv.used * worker.spec.block_tokens + length
        added_ms += timing.step_ms(StepShape(worker.slots_used + 1, context_tokens)) - alone_ms
    return added_ms * tuning.FORESEEN_STEPS
