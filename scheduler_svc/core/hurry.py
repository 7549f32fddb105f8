"""For a prompt that is about to miss its target, less urgent decodes sit out a few steps.

It is no preemption: they keep their slots, their KV and their targets.
"""

from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Grants
from scheduler_svc.core.pace import Pace, prefill_share
from scheduler_svc.core.request import Request
from scheduler_svc.core.worker import Attempt, Worker

_LONGEST_BREAK_S = 0.3
_SPARE_STEPS = 3


def in_a_hurry(books: Books, worker: Worker, pace: Pace, request: Request) -> bool:
    """Whether it would be late at the steady pace, and a burst could save it."""
    if not (request.ttft_slo_ms and pace.shape.decodes) or request.output:
        return False
    steady = prefill_share(worker, pace, pace.steady_ms(request.urgency))
    own_ms = _own_ms(worker, request)
    left_ms = request.time_left_ms(max(books.now_s, worker.free_at_s))
    return own_ms < left_ms < own_ms / steady + _SPARE_STEPS * pace.plain_ms


def make_way(books: Books, prompt: Attempt) -> None:
    worker, request = prompt.worker, prompt.request
    if worker.aside or not worker.spec.can_pause or request.urgency >= max(worker.runners):
        return
    if _own_ms(worker, request) > _LONGEST_BREAK_S * 1e3:
        return
    back_s = books.now_s + _LONGEST_BREAK_S
    for attempt in worker.decoding:
        other = attempt.request
        next_due_s = other.pace_origin_s + other.tpot_slo_ms / 1e3 * len(other.output)
        can_wait = not other.tpot_slo_ms or next_due_s > back_s + _LONGEST_BREAK_S
        running = not attempt.awaits and attempt not in worker.eased
        if running and can_wait and other.standing > request.urgency:
            attempt.revoked, attempt.granted = max(attempt.revoked, attempt.granted), 0
            worker.aside[attempt] = None
    if worker.aside:
        worker.aside_for = (prompt, back_s)
        worker.pace_changed = True
        books.order(worker, Grants([a.id for a in worker.aside], [0] * len(worker.aside)))


def call_back(books: Books, worker: Worker) -> None:
    """Ends the break once the prompt is through, or has taken too long."""
    if worker.aside_for:
        prompt, back_s = worker.aside_for
        if prompt not in worker.prefilling or books.now_s >= back_s:
            worker.renewing.update(worker.aside)
            worker.aside.clear()
            worker.aside_for = None


def _own_ms(worker: Worker, request: Request) -> float:
    return worker.timing.prefill_ms(request.length - request.unfilled_tokens, request.length)
