"""The score of a worker for a prompt."""

from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.view import Candidate, ClusterView, recent_slack
from scheduler_svc.core.tiers.sources import expected_prefix


def prefill_time(view: ClusterView, request: Request, candidate: Candidate) -> float:
    """The time to its first token, plus the work that it adds for everyone else."""
    if not candidate.prefills:
        return 0.0
    worker, timing, ahead = candidate.worker, candidate.worker.timing, candidate.ahead
    slack = recent_slack(worker, view.now_s)
    speed = slack.steady_speed(request.urgency)
    prefix_tokens, load_ms = expected_prefix(view, request, worker)
    own_ms = timing.prefill_ms(prefix_tokens, request.length)
    ahead_ms = sum(timing.prefill_ms(r.length - r.unfilled_tokens, r.length) for r in ahead)
    wait_ms = max(load_ms, worker.wait_ms(view.now_s) + ahead_ms / speed)
    first_token_ms = wait_ms + own_ms / speed
    if request.ttft_slo_ms and not ahead:
        first_token_ms = wait_ms + own_ms / slack.burst_speed(request.urgency)

    if not candidate.lent:
        queued_tokens = max(0, view.queues.new.tokens - request.length) / len(view.fleet)
        queued_ms = timing.prefill_ms(0, 1) * queued_tokens
        candidate.behind = wait_ms + queued_ms / speed > view.settings.lend_after_ms
    if request.ttft_slo_ms and not request.output:
        left_ms = request.time_left_ms(view.now_s)
        candidate.late = first_token_ms > left_ms * tuning.LATE_SHARE_OF_TIME
    return first_token_ms + own_ms
