"""While prompts with deadlines queue up, answers that are ahead are slowed to their target pace.

That lends their time to the prompts at the price of slots and KV, so it absorbs a burst and does
nothing for a lasting overload. It is no preemption: the answer keeps its slot and meets its target.
"""

from math import inf

from baton.costs import StepShape
from scheduler_svc.core.books import Books
from scheduler_svc.core.pace import exact_pace_of
from scheduler_svc.core.reasons import Cause
from scheduler_svc.core.worker import Attempt, Worker

_PRESSING_BACKLOG_MS = 200.0
_LEAST_LEAD_S = 0.3
_LEAST_STEPS_A_TOKEN = 2.0  # with a tighter target than this there is too little to gain
_FULL = 0.85  # of slots or blocks
_CROWDED_SHARE_OF_TARGET = 0.8


def prompts_press(books: Books) -> bool:
    """Whether a prompt with a deadline heads a long queue that waits for time and not for room."""
    first, workers = books.queue.first(), books.fleet.healthy
    if not (first and first.ttft_slo_ms and first.wait and workers):
        return False
    backlog_ms = workers[0].timing.prefill_ms(0, 1) * books.queue.tokens / len(workers)
    return first.wait.cause is Cause.BATCH_BUDGET and backlog_ms > _PRESSING_BACKLOG_MS


def has_room(worker: Worker) -> bool:
    return (
        worker.slots_used < _FULL * worker.spec.max_sequences
        and worker.kv.used < _FULL * worker.kv.capacity
    )


def loosest_unslowed_ms(books: Books, worker: Worker) -> float:
    """Answers with a looser target than this may be slowed now.

    Either way something else keeps the worker stepping, so slowed answers need no timer.
    """
    if worker.spec.self_paced or not worker.steps or not (books.prompts_press or worker.eased):
        return inf
    if books.prompts_press and worker.prefilling:
        return _LEAST_STEPS_A_TOKEN * worker.steps[-1].duration_ms
    # Those already slowed stay so while all together would hold up the tightest.
    pace = exact_pace_of(worker, books.now_s, books.settings)
    tightest_ms, everyone = pace.slack_for(inf).mean, len(worker.decoding)
    context_tokens = pace.shape.context_tokens * everyone // max(1, pace.shape.decodes)
    step_ms = worker.timing.step_ms(StepShape(everyone, context_tokens))
    return tightest_ms if step_ms > _CROWDED_SHARE_OF_TARGET * tightest_ms else inf


def eased_grant(books: Books, attempt: Attempt) -> int | None:
    """Its grant until its next turn, or None if it cannot be slowed."""
    worker, request = attempt.worker, attempt.request
    tpot_s = request.tpot_slo_ms / 1e3
    lead_s = request.pace_origin_s + tpot_s * len(request.output) - books.now_s
    if lead_s < _LEAST_LEAD_S or not (attempt in worker.eased or has_room(worker)):
        return None
    next_s = worker.eased.get(attempt, books.now_s)
    worker.eased[attempt] = max(next_s + tpot_s, books.now_s)
    return max(attempt.granted, request.length)
