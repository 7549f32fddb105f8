"""When the sessions do not all fit, those that have no KV wait, and those that have it go on.

Otherwise each would evict another, and all would spend the workers' time on computing again.
"""

from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import ClusterView
from scheduler_svc.core.state.worker_group import by_room, by_victims
from scheduler_svc.core.tiers.sources import holders


def must_wait(state: SchedulerState, request: Request) -> bool:
    turn, sessions = request.turn, state.cache.sessions
    if not (turn and turn.session.proven and state.settings.sessions):
        return False
    if not (turn.counted or turn.first or turn.changed) and turn.session.live == 1:
        sessions.note_return(missed=_is_cold(state, request))
    turn.counted = True
    if request.promoted or request.started or sessions.miss_share < tuning.THRASHING_MISS_SHARE:
        return False
    return _is_crowded(state, request) and _is_cold(state, request)


def _is_cold(view: ClusterView, request: Request) -> bool:
    """Whether most of its prompt's time is still to be spent, and its target is at risk by that."""
    if not view.fleet.groups:
        return False
    example = view.fleet.groups[0].example
    tokens = 0
    for worker in holders(view, request, example.prefix_of(request)):
        on_host = worker.host.kv.cached(worker.hashes_of(request)) * worker.spec.block_tokens
        tokens = max(tokens, on_host, worker.reusable_tokens(request))
    prefill_ms = example.timing.prefill_ms
    spare_ms = request.time_left_ms(view.now_s) * tuning.COLD_SHARE_OF_TIME
    return prefill_ms(tokens, request.length) > max(prefill_ms(0, tokens), spare_ms)


def _is_crowded(view: ClusterView, request: Request) -> bool:
    """Less urgent requests do not count, so the least urgent sessions wait first."""
    groups = [group for group in view.fleet.groups if group.decodes]
    workers = [group.sorted_by(order)[0] for group in groups for order in (by_room, by_victims)]
    return all(_held_share(each, request.urgency) > tuning.CROWDED_KV_SHARE for each in workers)


def _held_share(worker: Worker, urgency: int) -> float:
    others = (a for a in worker.attempts.values() if a.request.victim_priority > urgency)
    return (worker.kv.used - sum([attempt.blocks for attempt in others])) / worker.kv.capacity
