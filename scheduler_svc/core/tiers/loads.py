"""Brings a placed prompt the prefix that its device lacks, and says afterwards how that went."""

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.copies import CacheCopy, Loading, Route
from scheduler_svc.core.messages import Tier
from scheduler_svc.core.state.entities import Attempt, Worker
from scheduler_svc.core.state.reasons import Miss, Reused
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.tiers.sources import cheapest, sources


def seek(state: SchedulerState, attempt: Attempt) -> None:
    """Orders its next load, or joins another's of the same blocks, or lets it be computed."""
    worker, hashes, loading = attempt.worker, attempt.hashes, attempt.loading or Loading()
    last = loading.loads[-1] if loading.loads else None
    if last and not last.ended and (last.attempt == attempt.id or state.now_s < last.late_s):
        return
    have = worker.kv.cached(hashes)
    load = None
    if have < len(hashes) and len(loading.loads) < tuning.LOADS_AN_ATTEMPT:
        on_time = (each for each in worker.loads if state.now_s < each.late_s)
        load = next((each for each in on_time if each.suits(hashes, have)), None)
        load = load or _order(state, attempt, loading, have)
    if load:
        loading.loads.append(load)
    elif loading.loads:
        attempt.reusable = worker.reusable_tokens(attempt.request)
    attempt.seeking = load is not None
    if load or loading.declined_blocks:
        attempt.loading = loading


def _order(
    state: SchedulerState, attempt: Attempt, loading: Loading[Worker], have: int
) -> CacheCopy[Worker] | None:
    worker = attempt.worker
    if not (found := list(sources(state, attempt.request, worker, have))):
        return None
    failed = {
        load.source for load in loading.loads if load.attempt == attempt.id and not load.complete
    }
    if not (way := cheapest(worker, found, have, state.now_s, failed)):
        loading.declined_blocks = max(source.blocks for source in found)
        for source in found:
            source.rate(worker).doubt()
        return None
    holder, tier, blocks = way[0].source
    attempt.reusable = max(attempt.reusable, way[-1].source.blocks * worker.spec.block_tokens)
    copy = CacheCopy(holder, tier, worker, Tier.DEVICE, attempt.hashes[:blocks], have, attempt.id)
    state.cache.start_copy(copy, state.now_s)
    return copy


def reused(attempt: Attempt) -> Reused:
    """Once it has its first token."""
    request = attempt.request
    loads = attempt.loading.loads if attempt.loading else []
    pulls = [load for load in loads if load.route is Route.PULL and load.copied_tokens]
    cached = request.cached_tokens
    pulled = min(cached, sum([load.copied_tokens for load in pulls]))
    host = min(cached - pulled, sum([each.copied_tokens for each in loads if each not in pulls]))
    names = tuple({load.source.name: None for load in pulls})
    computed = request.prompt_tokens - cached
    return Reused(cached - host - pulled, host, pulled, names, computed, _miss(attempt))


def _miss(attempt: Attempt) -> Miss | None:
    turn, loading = attempt.request.turn, attempt.loading
    blocks = attempt.request.cached_tokens // attempt.worker.spec.block_tokens
    if loading and any(blocks < len(load.hashes) and not load.complete for load in loading.loads):
        return Miss.COPY_FAILED
    if loading and 2 * (loading.declined_blocks - blocks) > len(attempt.hashes) - blocks:
        return Miss.SLOWER_TO_COPY
    if turn is None:
        return None
    if blocks + tuning.LEAST_LOAD_BLOCKS <= turn.shared_blocks:  # fewer are not even looked for
        declined = loading.declined_blocks if loading else 0
        return Miss.SLOWER_TO_COPY if declined >= turn.shared_blocks else Miss.EVICTED
    if 2 * blocks >= len(attempt.hashes) and turn.first:
        return None
    return Miss.CHANGED if turn.changed else Miss.FIRST_TURN if turn.first else None
