"""Less urgent decodes sit out steps that would make a more urgent request miss a target.

It is no preemption: they keep their slots and their KV. The time counts as waiting.
"""

from collections.abc import Collection
from math import inf

from baton.costs import StepShape
from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Grants
from scheduler_svc.core.pace import Pace, prefill_share
from scheduler_svc.core.reasons import Note
from scheduler_svc.core.request import Request
from scheduler_svc.core.worker import Attempt, Worker

_LONGEST_BREAK_S = 0.3
_SPARE_STEPS = 3
_TURN_S = 0.1
_CROWDED_SHARE_OF_TARGET = 0.85
_SAT_OUT = Note("it sat out some steps, so that a more urgent request could meet its target")


def in_a_hurry(books: Books, worker: Worker, pace: Pace, request: Request) -> bool:
    """Whether it would be late at the steady pace, and a burst could save it."""
    if not (request.ttft_slo_ms and pace.shape.decodes) or request.output:
        return False
    steady = prefill_share(worker, pace, pace.steady_ms(request.urgency))
    own_ms = _own_ms(worker, request)
    left_ms = request.time_left_ms(max(books.now_s, worker.free_at_s))
    return own_ms < left_ms < own_ms / steady + _SPARE_STEPS * pace.plain_ms


def make_way(books: Books, prompt: Attempt) -> None:
    """For a prompt in a hurry, all that can afford it sit out."""
    worker, request = prompt.worker, prompt.request
    if worker.aside_for or not worker.spec.can_pause or request.urgency >= max(worker.runners):
        return
    if _own_ms(worker, request) > _LONGEST_BREAK_S * 1e3:
        return
    aside = [
        attempt
        for attempt in worker.decoding
        if _is_running(attempt)
        and attempt.request.standing > request.urgency
        and _can_wait(attempt.request, books.now_s)
    ]
    if aside:
        worker.aside_for = prompt
        worker.aside_until_s = books.now_s + _LONGEST_BREAK_S
        _set_aside(books, worker, aside)


def review(books: Books, worker: Worker) -> None:
    """Ends a break once its prompt is through or its time is up, and picks who sits out next."""
    prompt = worker.aside_for
    over = prompt not in worker.prefilling if prompt else worker.targets_changed
    if not over and books.now_s < worker.aside_until_s:
        return
    worker.aside_for, worker.targets_changed = None, False
    worker.aside_until_s = books.now_s + _TURN_S
    mixed = len(worker.runners) > 1 and worker.spec.can_pause
    aside = _in_the_way(worker, books.now_s) if mixed else {}
    for attempt in [attempt for attempt in worker.aside if attempt not in aside]:
        del worker.aside[attempt]
        worker.renewing[attempt] = None
        books.time_wait(attempt.request)
    _set_aside(books, worker, aside)


def _in_the_way(worker: Worker, now_s: float) -> dict[Attempt, None]:
    """The decodes without which a step fits the more urgent ones' targets. They take turns."""
    running = [attempt for attempt in worker.decoding if _is_running(attempt)]
    targets_ms: dict[int, float] = {}
    for request in (attempt.request for attempt in worker.decoding):
        if 0 < request.tpot_slo_ms < targets_ms.get(request.urgency, inf):
            targets_ms[request.urgency] = request.tpot_slo_ms
    decodes, context_tokens = len(running), sum(attempt.request.length for attempt in running)
    aside: dict[Attempt, None] = {}
    for urgency, target_ms in sorted(targets_ms.items()):
        most_ms = _CROWDED_SHARE_OF_TARGET * target_ms
        hopeless = worker.timing.step_ms(StepShape(1)) > target_ms
        if hopeless or worker.timing.step_ms(StepShape(decodes, context_tokens)) <= most_ms:
            continue
        others = [a for a in running if a.request.standing > urgency and a not in aside]
        others.sort(key=lambda a: (-a.request.standing, a in worker.aside, a.request.waited_s))
        for attempt in others:
            aside[attempt] = None
            decodes, context_tokens = decodes - 1, context_tokens - attempt.request.length
            if worker.timing.step_ms(StepShape(decodes, context_tokens)) <= most_ms:
                break
    return aside


def _set_aside(books: Books, worker: Worker, attempts: Collection[Attempt]) -> None:
    new = [attempt for attempt in attempts if attempt not in worker.aside]
    for attempt in new:
        request = attempt.request
        attempt.revoked, attempt.granted = max(attempt.revoked, attempt.granted), 0
        worker.aside[attempt] = None
        books.time_wait(request)
        if request.history[-1].reason is not _SAT_OUT:
            request.record(books.now_s, _SAT_OUT)
    if new:
        worker.pace_changed = True
        books.order(worker, Grants([attempt.id for attempt in new], [0] * len(new)))


def _is_running(attempt: Attempt) -> bool:
    return not attempt.awaits and attempt not in attempt.worker.eased


def _can_wait(request: Request, now_s: float) -> bool:
    next_due_s = request.pace_origin_s + request.tpot_slo_ms / 1e3 * len(request.output)
    return not request.tpot_slo_ms or next_due_s > now_s + 2 * _LONGEST_BREAK_S


def _own_ms(worker: Worker, request: Request) -> float:
    return worker.timing.prefill_ms(request.length - request.unfilled_tokens, request.length)
