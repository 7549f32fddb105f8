"""The score of a worker for an answer whose prompt is done."""

from math import inf

from baton.costs import StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.messages import Role
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.view import Candidate, ClusterView, recent_slack


def decode_time(view: ClusterView, request: Request, candidate: Candidate) -> float:
    """The time of a step with it, plus a share of the wait for its first."""
    if request.attempt is None:
        return 0.0
    worker, timing, length = candidate.worker, candidate.worker.timing, request.length
    slack = recent_slack(worker, view.now_s)
    step_ms = timing.step_ms(
        StepShape(slack.shape.decodes + 1, slack.shape.context_tokens + length)
    )
    wait_ms = worker.wait_ms(view.now_s)
    if request.attempt.worker is not worker:
        wait_ms += timing.link.ms(length)

    candidate.lent = worker.role is Role.PREFILL
    if (tightest_ms := slack.tightest_target_ms) < (request.tpot_slo_ms or inf):
        crowded = step_ms > tuning.BUSY_SHARE_OF_OTHERS_TARGET * tightest_ms
        candidate.behind = crowded or worker.nearly_full
    elif request.tpot_slo_ms:
        # Less urgent answers can skip steps for it, so among them it needs less of a margin.
        can_skip = max(worker.runners, default=-inf) > request.urgency
        share = tuning.SKIP_SHARE_OF_TARGET if can_skip else tuning.BUSY_SHARE_OF_TARGET
        candidate.behind = step_ms > share * request.tpot_slo_ms
    else:
        candidate.behind = step_ms > tuning.BUSY_TIMES_ALONE * timing.step_ms(StepShape(1, length))

    if candidate.lent and not candidate.behind:
        return -step_ms  # lent workers are filled one by one, so that the others keep long steps
    # Where steps take about as long at any load, only the slots in use tell workers apart.
    load = worker.slots_used / worker.spec.max_sequences
    return step_ms * (1 + load) + wait_ms / view.settings.grant_tokens
