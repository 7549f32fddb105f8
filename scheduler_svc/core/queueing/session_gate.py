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
    if not (turn and turn.session.proven and state.settings.sessions and state.fleet.groups):
        return False
    if not (turn.counted or turn.first) and turn.session.live == 1:
        blocks = _cached_blocks(state, request)
        lost = 2 * blocks < turn.shared_blocks and _is_cold(state, request, blocks)
        sessions.note_return(lost, state.now_s)
    turn.counted = True
    thrashing = sessions.miss_share(state.now_s) >= tuning.THRASHING_MISS_SHARE
    if request.promoted or request.started or not (thrashing or state.queues.deferred):
        return False
    state.cache.working_set.expire(state.now_s)
    others = state.cache.working_set.tokens_besides(turn.session)
    all_tiers = sum([group.kv_tokens + group.host_tokens for group in state.fleet.groups])
    overfull = others and others + request.length > tuning.WORKING_SET_SHARE * all_tiers
    if not (overfull or _is_crowded(state, request)):
        return False
    return _is_cold(state, request, _cached_blocks(state, request))


def _cached_blocks(view: ClusterView, request: Request) -> int:
    """The most that any tier of any worker has."""
    blocks = 0
    for worker in holders(view, request, view.fleet.groups[0].example.prefix_of(request)):
        on_device = worker.reusable_tokens(request) // worker.spec.block_tokens
        blocks = max(blocks, on_device, worker.host.kv.cached(worker.hashes_of(request)))
    return blocks


def _is_cold(view: ClusterView, request: Request, cached_blocks: int) -> bool:
    """Whether most of its prompt's time is still to be spent, and that is long enough to matter."""
    example = view.fleet.groups[0].example
    timing, tokens = example.timing, cached_blocks * example.spec.block_tokens
    spare_ms = request.time_left_ms(view.now_s) * tuning.COLD_SHARE_OF_TIME
    least_ms = max(timing.prefill_ms(0, tokens), timing.full_batch_ms, spare_ms)
    return timing.prefill_ms(tokens, request.length) > least_ms


def _is_crowded(view: ClusterView, request: Request) -> bool:
    """Less urgent requests do not count, so the least urgent sessions wait first."""
    groups = [group for group in view.fleet.groups if group.decodes]
    workers = [group.sorted_by(order)[0] for group in groups for order in (by_room, by_victims)]
    return all(_held_share(each, request.urgency) > tuning.CROWDED_KV_SHARE for each in workers)


def _held_share(worker: Worker, urgency: int) -> float:
    others = (a for a in worker.attempts.values() if a.request.victim_priority > urgency)
    return (worker.kv.used - sum([attempt.blocks for attempt in others])) / worker.kv.capacity
