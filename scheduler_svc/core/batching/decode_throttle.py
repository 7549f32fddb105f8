"""While prompts with deadlines queue up, answers that are ahead are slowed to their TPOT target.

That lends their time to the prompts at the price of slots and KV, so it absorbs a burst and does
nothing for a lasting overload. It is no preemption: the answer keeps its slot and meets its target.
"""

from math import inf

from baton.costs import StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Attempt, Worker
from scheduler_svc.core.state.reasons import Cause
from scheduler_svc.core.state.view import ClusterView, exact_slack


class DecodeThrottle:
    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self._on = False

    def update(self) -> None:
        """It is on while a prompt with a deadline heads a long queue that waits for time alone."""
        queue, workers = self._view.queues.new, self._view.fleet.healthy
        first, self._on = queue.first(), False
        if first and first.ttft_slo_ms and first.wait and workers:
            backlog_ms = workers[0].timing.prefill_ms(0, 1) * queue.tokens / len(workers)
            long = backlog_ms > tuning.THROTTLE_BACKLOG_MS
            self._on = long and first.wait.cause is Cause.BATCH_BUDGET

    def loosest_exempt_ms(self, worker: Worker) -> float:
        """Answers with a looser target than this may be slowed now.

        Either way something else keeps the worker stepping, so slowed answers need no timer.
        """
        if not (worker.stepped and worker.steps and (self._on or worker.grants.throttled)):
            return inf
        if self._on and worker.prefilling:
            return tuning.THROTTLE_STEPS_A_TOKEN * worker.steps[-1].duration_ms
        # Those already slowed stay so while all together would hold up the tightest.
        slack, everyone = exact_slack(worker, self._view.now_s), len(worker.decoding)
        context_tokens = slack.shape.context_tokens * everyone // max(1, slack.shape.decodes)
        step_ms = worker.timing.step_ms(StepShape(everyone, context_tokens))
        tightest_ms = slack.tightest_target_ms
        return tightest_ms if step_ms > tuning.THROTTLE_SHARE_OF_TARGET * tightest_ms else inf

    def take_turn(self, attempt: Attempt) -> int | None:
        """Its grant until its next turn, or None if it cannot be slowed."""
        request, now_s, grants = attempt.request, self._view.now_s, attempt.worker.grants
        tpot_s = request.tpot_slo_ms / 1e3
        lead_s = request.tpot_origin_s + tpot_s * len(request.output) - now_s
        no_room = attempt not in grants.throttled and attempt.worker.nearly_full
        if lead_s < tuning.THROTTLE_LEAD_S or no_room:
            return None
        grants.throttle(attempt, tpot_s, now_s)
        return max(attempt.granted, request.length)
