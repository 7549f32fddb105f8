"""What a new request would find here, for a caller that chooses among schedulers."""

from math import inf
from typing import NamedTuple

from scheduler_svc.core.placement.filter import open_decode_slots
from scheduler_svc.core.state.entities import Worker
from scheduler_svc.core.state.view import ClusterView
from scheduler_svc.core.state.worker_group import by_room, by_victims, for_prompts

_MAX_UINT32 = 2**32 - 1


class Load(NamedTuple):
    """See GetLoadResponse in scheduler.proto."""

    ready: bool = False
    waiting_ahead: int = 0
    backlog_ms: float = 0.0
    backlog_ms_per_token: float = 0.0
    free_slots: int = 0
    preemptible_slots: int = 0
    room_tokens: int = 0
    slots: int = 0
    weights: tuple[str, ...] = ()
    max_waiting: int = 0


def load_at(view: ClusterView, urgency: int) -> Load:
    fleet = view.fleet
    if not fleet.ready:
        return Load()
    cutoff = view.settings.preemptible_above(urgency)
    ahead = [queue.ahead_of(urgency) for queue in (view.queues.new, view.queues.recompute)]
    ahead.append(view.queues.deferred.ahead_of(urgency - 1))
    prefillers = [group for group in fleet.groups if group.prefills]
    decoders = [group for group in fleet.groups if group.decodes]
    soonest = [group.sorted_by(for_prompts)[0] for group in prefillers]
    roomiest = [g.sorted_by(order)[0] for g in prefillers for order in (by_room, by_victims)]
    ms_per_token = soonest[0].timing.prefill_ms(0, 1) / fleet.capacity.prefillers
    queued_ms = ms_per_token * sum(backlog.tokens for backlog in ahead)
    free_slots = max(0, open_decode_slots(fleet, decoders, inf))
    queue_limits = view.settings.max_waiting_requests, view.settings.max_tenant_waiting_requests
    return Load(
        ready=True,
        waiting_ahead=sum(backlog.requests for backlog in ahead),
        backlog_ms=queued_ms + min(_busy_ms(worker, urgency, view.now_s) for worker in soonest),
        backlog_ms_per_token=ms_per_token,
        free_slots=free_slots,
        preemptible_slots=max(0, open_decode_slots(fleet, decoders, cutoff)) - free_slots,
        room_tokens=max(_room_tokens(worker, cutoff) for worker in roomiest),
        slots=sum(group.slots for group in decoders),
        weights=tuple({group.example.spec.weights: None for group in decoders}),
        max_waiting=min(*queue_limits, _MAX_UINT32),
    )


def _busy_ms(worker: Worker, urgency: int, now_s: float) -> float:
    ahead = (a.request for a in worker.prefilling if a.request.urgency <= urgency)
    ahead_ms = sum(worker.timing.prefill_ms(r.length - r.unfilled_tokens, r.length) for r in ahead)
    return worker.wait_ms(now_s) + ahead_ms


def _room_tokens(worker: Worker, cutoff: float) -> int:
    freed = worker.returning_blocks()
    for attempt in worker.attempts.values():
        if attempt.blocks and not attempt.leaving and attempt.request.victim_priority > cutoff:
            freed.add(attempt.hashes, attempt.blocks)
    blocks = max(0, worker.free_blocks + freed.blocks)
    return min(worker.max_length, blocks * worker.spec.block_tokens)
