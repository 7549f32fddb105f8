"""Extends grants before they run out, and makes somebody yield when KV has."""

from itertools import filterfalse
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.batching import decode_skipping
from scheduler_svc.core.batching.decode_throttle import DecodeThrottle
from scheduler_svc.core.cache.ledger import FreedBlocks
from scheduler_svc.core.preemption import victims
from scheduler_svc.core.preemption.modes import preempt
from scheduler_svc.core.state.entities import Attempt, Worker
from scheduler_svc.core.state.scheduler_state import SchedulerState


def renew(state: SchedulerState, throttle: DecodeThrottle, worker: Worker) -> None:
    grants = worker.grants
    grants.out_of_blocks.clear()
    decode_skipping.review(state, worker)
    mid_batch = worker.batches_in_flight and worker not in state.next.stepped
    if not grants.due and (mid_batch or not grants.throttled):
        return
    exempt_ms = throttle.loosest_exempt_ms(worker)
    attempts = grants.take_due(state.now_s if exempt_ms < inf else inf)
    blocks_each = worker.blocks_for(state.settings.grant_tokens) + 1
    together = exempt_ms == inf and worker.free_blocks >= len(worker.decoding) * blocks_each
    if together and _renew_together(worker, attempts):
        return
    if together or worker.free_blocks < len(attempts) * blocks_each:
        attempts.sort(key=lambda attempt: attempt.request.rank())
    for attempt in attempts:
        slowed = throttle.take_turn(attempt) if attempt.request.tpot_slo_ms > exempt_ms else None
        whole = _extend(attempt, slowed or worker.next_grant(attempt.request))
        grants.renewed(attempt, whole, throttled=bool(slowed))
    for blocks, attempt in enumerate(grants.out_of_blocks, 1):
        if attempt in worker.decoding:
            _make_room(state, attempt, blocks)


def _renew_together(worker: Worker, due: list[Attempt]) -> bool:
    """One that runs low renews all, which then run low at the same step. False: no room."""
    grants, ahead = worker.grants, worker.settings.grant_tokens
    grants.end_throttling()
    if all(a.granted - a.request.length >= ahead // 2 or a.granted_to_end for a in due):
        return True
    attempts, positions, more_blocks, size = [], [], 0, worker.spec.block_tokens
    for attempt in filterfalse(grants.skipping.__contains__, worker.decoding):
        request = attempt.request
        end = request.prompt_tokens + len(request.output) + ahead
        position = (end if end < request.limit else request.limit) - 1
        if position > attempt.granted and not attempt.awaits:
            more_blocks += -(-position // size) - attempt.blocks
            attempts.append(attempt)
            positions.append(position)
    if more_blocks > worker.free_blocks:  # an engine can be far past its last grants
        return False
    if attempts:
        worker.grant(attempts, positions)
    return True


def _extend(attempt: Attempt, wanted: int) -> bool:
    """Grants as much as there are blocks for, and says whether that was all."""
    worker, request = attempt.worker, attempt.request
    affordable = (attempt.blocks + max(0, worker.free_blocks)) * worker.spec.block_tokens
    position = min(wanted, affordable)
    if position > attempt.granted:
        worker.grant([attempt], [position])
    if position < wanted and position - (request.length - 1) <= tuning.EVICTION_LEAD_TOKENS:
        worker.grants.out_of_blocks.append(attempt)
    return position == wanted


def _make_room(state: SchedulerState, needy: Attempt, blocks: int) -> None:
    """Preempts until that many blocks are on their way back."""
    worker = needy.worker
    coming = worker.returning_blocks()
    while (short := blocks - worker.free_blocks - coming.blocks) > 0:
        *others, victim = holders = victims.holders_in_order(worker)
        if not (others and victims.may_yield_for_growth(victim) and state.next.can_evict([victim])):
            return
        equals = victim.request.victim_priority <= needy.request.victim_priority
        if equals and _about_to_finish(worker, holders) >= short:
            return
        # One that has to yield for its own growth makes way for the first.
        winner = others[0] if victim is needy else needy
        coming.add(victim.hashes, victim.blocks)
        worker.growth.forced_eviction()
        preempt(state, victim, winner.request, short, for_growth=True)
        if victim is needy:
            return


def _about_to_finish(worker: Worker, holders: list[Attempt]) -> int:
    """Blocks of sequences that are granted to their end, and so will return them unasked."""
    freed = FreedBlocks(worker.kv)
    for attempt in holders:
        if attempt in worker.decoding and attempt.granted_to_end:
            freed.add(attempt.hashes, attempt.blocks)
    return freed.blocks
