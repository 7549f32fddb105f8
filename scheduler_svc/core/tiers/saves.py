"""Copies what turns left on a device to host memory, shortly before it would be evicted.

A device evicts at once, whenever it needs room, so the copy has to be made ahead of that.
"""

from collections.abc import Iterator
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.copies import CacheCopy, Unsaved
from scheduler_svc.core.cache.sessions import Session
from scheduler_svc.core.messages import Tier
from scheduler_svc.core.state.entities import Health, Worker
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.tiers.sources import is_peer


class _Place(NamedTuple):
    worker: Worker
    victims: list[Session]
    cost_ms: float


def save_ahead(state: SchedulerState, worker: Worker) -> None:
    offloads = worker.offloads
    while offloads.unsaved:
        entry = next(iter(offloads.unsaved.values()))
        crowded = offloads.unsaved_hashes > tuning.HASHES_A_BLOCK * worker.kv.capacity
        margin = worker.kv.margin(entry.released) - worker.reserved_blocks
        if margin >= _lead_blocks(worker, entry) and not crowded:
            return
        offloads.take(entry.session)
        if worker.has_host_cache and state.cache.sessions.is_expected_back(
            entry.session, state.now_s
        ):
            _save(state, worker, entry)


def _lead_blocks(worker: Worker, entry: Unsaved) -> float:
    """A prefix is saved once fewer blocks than this can be taken before it."""
    if not worker.has_host_cache:
        return 1
    if worker.health is Health.DRAINING:
        return worker.kv.capacity + 1
    longest, host = worker.blocks_for(worker.max_length), worker.host.kv
    if host.free < len(entry.hashes):
        return min(longest, max(tuning.DUPLICATE_SHARE * host.capacity, len(entry.hashes)))
    return tuning.SAVE_AHEAD_SEQUENCES * longest


def _save(state: SchedulerState, worker: Worker, entry: Unsaved) -> None:
    entry = entry._replace(hashes=entry.hashes[: worker.kv.cached(entry.hashes)])
    session, hashes = entry.session, entry.hashes
    if not hashes:
        return
    places = [_place(state, worker, each, entry) for each in _targets(state, worker, session)]
    best = min(filter(None, places), key=lambda place: place.cost_ms, default=None)
    if best is None:
        return
    target = best.worker
    for victim in best.victims:
        target.host.release(victim)
    state.cache.keep(session, hashes, target)
    if (have := target.host.kv.cached(hashes)) < len(hashes):
        copy = CacheCopy(worker, Tier.DEVICE, target, Tier.HOST, hashes, have)
        state.cache.start_copy(copy, state.now_s, entry)


def _targets(state: SchedulerState, worker: Worker, session: Session) -> Iterator[Worker]:
    """Its own host memory, the one that has the last turn, and a few others that change."""
    healthy, home = state.fleet.healthy, state.cache.kept_on.get(session)
    turn = worker.kv.released
    others = [healthy[(turn + n) % len(healthy)] for n in range(tuning.WORKERS_ASKED) if healthy]
    for each in dict.fromkeys([worker, *filter(None, [home]), *others]):
        able = each is worker or is_peer(each, worker)
        if able and each.has_host_cache and each.health is Health.HEALTHY:
            yield each


def _place(state: SchedulerState, source: Worker, target: Worker, entry: Unsaved) -> _Place | None:
    """None if it is not worth keeping there."""
    host, timing, size = target.host, target.timing, target.spec.block_tokens
    session, hashes, now_s = entry.session, entry.hashes, state.now_s
    start, end = host.kv.cached(hashes) * size, len(hashes) * size
    rate = timing.copy_rate(target is not source, on_host=True)
    cost_ms = rate.ms(end - start)
    if target is not source:  # so that of two equal places it takes its own
        cost_ms += tuning.COPY_OVERHEAD_MS
    if cost_ms > timing.prefill_ms(start, end) + tuning.COPY_OVERHEAD_MS:
        rate.doubt()
        return None
    if (victims := host.victims(hashes, session, now_s)) is None:
        return None
    for victim in victims:
        tokens = len(host.kept[victim]) * size
        if victim.on_device:
            cost_ms += timing.host.ms(tokens)
        else:
            soon = tuning.EVICTION_HORIZON_S / max(victim.wanted_in_s(now_s), tuning.LEAST_GAP_S)
            cost_ms += timing.prefill_ms(0, tokens) * soon
    return _Place(target, victims, cost_ms)
