"""Less urgent decodes skip steps that would make a more urgent request miss a target.

It is no preemption: they keep their slots and their KV. The time counts as waiting.
"""

from collections.abc import Collection, Iterable
from math import inf

from baton.costs import StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.prediction.slack import Slack
from scheduler_svc.core.state.entities import Attempt, Request, Worker
from scheduler_svc.core.state.reasons import Note
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import exact_slack

_SKIPPED = Note("it skipped some steps, so that a more urgent request could meet its target")


def needs_burst(worker: Worker, slack: Slack, request: Request, now_s: float) -> bool:
    """Whether a prompt would be late at the steady speed, and a few long steps could save it."""
    if not (request.ttft_slo_ms and slack.shape.decodes) or request.output:
        return False
    speed, own_ms = slack.steady_speed(request.urgency), _prefill_ms(worker, request)
    left_ms = request.time_left_ms(worker.next_batch_at(now_s)[0])
    return own_ms < left_ms < own_ms / speed + tuning.BURST_STEPS * slack.plain_ms


def for_prompts(state: SchedulerState, worker: Worker, prompts: Iterable[Attempt]) -> None:
    """For the first that needs a burst, all decodes that can afford it skip steps."""
    slack, now_s = exact_slack(worker, state.now_s), state.now_s
    unfilled = (attempt for attempt in prompts if attempt.request.unfilled_tokens)
    prompt = next((a for a in unfilled if needs_burst(worker, slack, a.request, now_s)), None)
    if prompt is None or worker.grants.skipping_for or not worker.spec.can_pause:
        return
    urgency, long_s = prompt.request.urgency, tuning.LONGEST_SKIP_S
    if urgency >= max(worker.runners) or _prefill_ms(worker, prompt.request) > long_s * 1e3:
        return
    others = [a for a in _running(worker) if a.request.victim_priority > urgency]
    if others := [a for a in others if _next_due_s(a.request) > now_s + 2 * long_s]:
        worker.grants.skip_until(now_s + long_s, prompt)
        _skip(state, worker, others)


def review(state: SchedulerState, worker: Worker) -> None:
    """Ends the skipping once its prompt is through or its time is up, and picks who skips next."""
    grants = worker.grants
    prompt = grants.skipping_for
    over = prompt not in worker.prefilling if prompt else grants.targets_changed
    if not over and state.now_s < grants.skipping_until_s:
        return
    grants.skip_until(state.now_s + tuning.SKIP_TURN_S)
    others = _in_the_way(worker) if len(worker.runners) > 1 and worker.spec.can_pause else {}
    for attempt in [attempt for attempt in grants.skipping if attempt not in others]:
        grants.stop_skipping(attempt)
        state.time_wait(attempt.request)
    _skip(state, worker, others)


def _in_the_way(worker: Worker) -> dict[Attempt, None]:
    """The decodes without which a step fits the more urgent ones' targets. They take turns."""
    targets_ms: dict[int, float] = {}
    for request in (attempt.request for attempt in worker.targeted):
        if request.tpot_slo_ms < targets_ms.get(request.urgency, inf):
            targets_ms[request.urgency] = request.tpot_slo_ms
    if not targets_ms:
        return {}
    running, step_ms, skipping = _running(worker), worker.timing.step_ms, worker.grants.skipping
    decodes, context_tokens = len(running), sum(attempt.request.length for attempt in running)
    chosen: dict[Attempt, None] = {}
    for urgency, target_ms in sorted(targets_ms.items()):
        most_ms = tuning.SKIP_SHARE_OF_TARGET * target_ms
        if step_ms(StepShape(decodes, context_tokens)) <= most_ms:
            continue
        others = [a for a in running if a.request.victim_priority > urgency and a not in chosen]
        their_tokens = sum(attempt.request.length for attempt in others)
        least_ms = step_ms(StepShape(decodes - len(others), context_tokens - their_tokens))
        if least_ms > target_ms:
            continue  # it misses whoever skips
        most_ms = max(most_ms, (least_ms + target_ms) / 2)
        others.sort(key=lambda a: (-a.request.victim_priority, a in skipping, a.request.waited_s))
        for attempt in others:
            if step_ms(StepShape(decodes, context_tokens)) <= most_ms:
                break
            chosen[attempt] = None
            decodes, context_tokens = decodes - 1, context_tokens - attempt.request.length
    return chosen


def _skip(state: SchedulerState, worker: Worker, attempts: Collection[Attempt]) -> None:
    for attempt in attempts:
        if attempt not in worker.grants.skipping:
            worker.revoke(attempt)
            state.time_wait(attempt.request)
            if attempt.request.history[-1].reason is not _SKIPPED:
                attempt.request.record(state.now_s, _SKIPPED)


def _running(worker: Worker) -> list[Attempt]:
    return [a for a in worker.decoding if not a.awaits and a not in worker.grants.throttled]


def _next_due_s(request: Request) -> float:
    if not request.tpot_slo_ms:
        return inf
    return request.tpot_origin_s + request.tpot_slo_ms / 1e3 * len(request.output)


def _prefill_ms(worker: Worker, request: Request) -> float:
    return worker.timing.prefill_ms(request.length - request.unfilled_tokens, request.length)
