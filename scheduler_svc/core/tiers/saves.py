"""Copies what turns left on a device to host memory, shortly before it would be evicted.

A device evicts at once, whenever it needs room, so the copy has to be made ahead of that.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.copies import CacheCopy, Unsaved, patience_ms
from scheduler_svc.core.cache.eviction import Cut
from scheduler_svc.core.cache.sessions import Session
from scheduler_svc.core.messages import Tier
from scheduler_svc.core.state.entities import Health, Request, Worker
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import ClusterView
from scheduler_svc.core.tiers.sources import is_peer


class _Place(NamedTuple):
    worker: Worker
    cuts: list[Cut]
    cost_ms: float


def save_ahead(state: SchedulerState, worker: Worker, wanted_blocks: int = 0) -> None:
    """`wanted_blocks` are about to be taken."""
    offloads = worker.offloads
    while offloads.unsaved:
        entry = next(iter(offloads.unsaved.values()))
        crowded = offloads.unsaved_hashes > tuning.HASHES_A_BLOCK * worker.kv.capacity
        margin = worker.kv.margin(entry.released) - worker.reserved_blocks - wanted_blocks
        if margin >= _lead_blocks(state, worker, entry) and not crowded:
            return
        offloads.take(entry.session)
        if worker.has_host_cache and state.cache.sessions.is_expected_back(
            entry.session, state.now_s
        ):
            _save(state, worker, entry)


def save_first(state: SchedulerState, request: Request, worker: Worker, blocks: int) -> bool:
    """Saves what that many blocks for the request would evict. True: it should wait for that."""
    if not would_spoil(state, request, worker, blocks):
        return False
    save_ahead(state, worker, blocks)
    return would_spoil(state, request, worker, blocks)


def would_spoil(view: ClusterView, request: Request, worker: Worker, blocks: int) -> bool:
    """Whether they would evict KV that the request should let be saved first."""
    offloads, now_s, size = worker.offloads, view.now_s, worker.spec.block_tokens
    if not (worker.has_host_cache and blocks and (offloads.saves or offloads.unsaved)):
        return False
    waits_ms = [(entry, (copy.late_s - now_s) * 1e3) for copy, entry in offloads.saves.items()]
    for entry in islice(offloads.unsaved.values(), 2):  # one may be its own
        waits_ms.append((entry, patience_ms(worker.timing.host.ms(len(entry.hashes) * size))))
    taken = blocks + worker.reserved_blocks
    return any(
        taken > worker.kv.margin(entry.released) and request.waits_for(entry.session, ms, now_s)
        for entry, ms in waits_ms
    )


def _lead_blocks(view: ClusterView, worker: Worker, entry: Unsaved) -> float:
    """A prefix is saved once fewer blocks than this can be taken before it."""
    if not worker.has_host_cache:
        return 1
    if worker.health is Health.DRAINING:
        return worker.kv.capacity + 1
    longest, host = worker.blocks_for(worker.max_length), worker.host.kv
    if host.free >= len(entry.hashes):
        return tuning.SAVE_AHEAD_SEQUENCES * longest
    # The host is full, so it keeps what the device has only for those who would not wait.
    if view.urgency.most(view.now_s) < entry.session.urgency:
        return min(longest, max(tuning.DUPLICATE_SHARE * host.capacity, len(entry.hashes)))
    return tuning.GROWTH_LEAD_SHARE * worker.kv.capacity


def _save(state: SchedulerState, worker: Worker, entry: Unsaved) -> None:
    session, targets = entry.session, list(_targets(state, worker, entry.session))
    most_blocks = max([each.host.kv.capacity for each in targets], default=0)
    if not (hashes := entry.hashes[: min(worker.kv.cached(entry.hashes), most_blocks)]):
        return
    entry = entry._replace(hashes=hashes)
    roomy = [each for each in targets if len(hashes) <= each.host.kv.capacity]
    places = filter(None, [_place(state, worker, each, entry) for each in roomy])
    if (best := min(places, key=lambda place: place.cost_ms, default=None)) is None:
        return
    target = best.worker
    for cut in best.cuts:
        target.host.apply(cut)
    state.cache.keep(session, hashes, target)
    if (have := target.host.kv.cached(hashes)) < len(hashes):
        copy = CacheCopy(worker, Tier.DEVICE, target, Tier.HOST, hashes, have, saves=entry)
        state.cache.start_copy(copy, state.now_s)


def _targets(state: SchedulerState, worker: Worker, session: Session) -> Iterator[Worker]:
    """Its own host memory, the one that has the last turn, and a few others that change."""
    healthy, home = state.fleet.healthy, state.cache.kept_on.get(session)
    start = worker.kv.released  # any number that varies, and repeats in a simulation
    others = [healthy[(start + n) % len(healthy)] for n in range(tuning.WORKERS_ASKED) if healthy]
    for each in dict.fromkeys([worker, *filter(None, [home]), *others]):
        able = each is worker or is_peer(each, worker, state.now_s)
        if able and each.has_host_cache and each.health is Health.HEALTHY:
            yield each


def _place(state: SchedulerState, source: Worker, target: Worker, entry: Unsaved) -> _Place | None:
    """None if it is not worth keeping there."""
    host, timing, size = target.host, target.timing, target.spec.block_tokens
    session, hashes, now_s = entry.session, entry.hashes, state.now_s
    start, end = host.kv.cached(hashes) * size, len(hashes) * size
    rate = timing.copy_rate(target is not source, on_host=True)
    cost_ms = rate.ms(end - start)
    if cost_ms > timing.prefill_ms(start, end) + tuning.COPY_PREFERENCE_MS:
        rate.doubt()
        return None
    if target is not source:  # which also needs a connection, and the next turn a pull
        cost_ms += tuning.COPY_PREFERENCE_MS
    if (cuts := host.room_for(session, hashes, now_s)) is None:
        return None
    for _, victim, _, miss_ms, _ in cuts:
        if victim.on_device:  # its next save is that much longer
            cost_ms += timing.host.ms(len(host.kept[victim]) * size)
        else:
            wanted_in_s = max(victim.wanted_in_s(now_s), tuning.LEAST_GAP_S)
            cost_ms += miss_ms * tuning.EVICTION_HORIZON_S / wanted_in_s
    return _Place(target, cuts, cost_ms)
