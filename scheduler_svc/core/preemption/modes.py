"""Makes a victim yield in the cheapest way that it can survive: pause, swap, move or recompute.

A passthrough that has work to lose survives only an eviction inside its engine.
"""

from collections import defaultdict

from baton.costs import StepShape
from scheduler_svc.core.messages import UpdateKind
from scheduler_svc.core.placement import eligibility, score, shortlist
from scheduler_svc.core.placement.filter import Holdback, filter_workers
from scheduler_svc.core.state.entities import Attempt, Request, Worker
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.reasons import Cause, Mode, Preempted, Reason, Wait
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import Candidate, ClusterView


def preempt(
    state: SchedulerState, victim: Attempt, winner: Request, short_blocks: int, *, for_growth: bool
) -> None:
    """With `short_blocks` the victim's blocks are wanted, and otherwise only its slot."""
    request, forced = victim.request, state.settings.preemption_mode

    def counted(mode: Mode, costs_ms: dict[Mode, float]) -> Preempted:
        how = Preempted(mode, winner.ref(), short_blocks, costs_ms, for_growth, victim.worker.name)
        return state.count_preemption(request, how)

    state.cancel_nomination(request)
    if request.state is State.TRANSFERRING:
        state.cancel_transfer(request, counted(Mode.PAUSE, {Mode.PAUSE: 0.0}))
        return

    destination = _destination(state, victim) if forced in ("auto", "move") else None
    costs_ms = _costs_ms(state, victim, short_blocks > 0, destination, for_growth)
    mode = Mode(forced) if forced in costs_ms else min(costs_ms, key=costs_ms.__getitem__)
    reason = counted(mode, costs_ms)
    if mode is Mode.PAUSE:
        _stop(state, victim, UpdateKind.PAUSED, reason)
    elif mode in (Mode.SWAP, Mode.EVICT):
        _stop(state, victim, UpdateKind.SWAPPED_OUT, reason)
    elif mode is Mode.MOVE and destination:
        _move(state, victim, destination, reason)
    elif victim.has_slot:  # tokens may still be on their way, and it may even finish
        _stop(state, victim, UpdateKind.RELEASED, reason)
    else:
        state.requeue(request, reason)


def try_move(state: SchedulerState, attempt: Attempt, reason: Reason) -> None:
    """Moves it if another worker has room now."""
    if destination := _destination(state, attempt):
        _move(state, attempt, destination, reason)


def pause_if_backpressured(state: SchedulerState, request: Request) -> None:
    attempt = request.attempt
    if request.backpressured and attempt and request.state in (State.PREFILLING, State.DECODING):
        how = UpdateKind.PAUSED if attempt.worker.spec.can_pause else UpdateKind.RELEASED
        _stop(state, attempt, how, Wait(Cause.READER))


def _costs_ms(
    view: ClusterView,
    victim: Attempt,
    for_blocks: bool,
    destination: Candidate | None,
    for_growth: bool,
) -> dict[Mode, float]:
    """The time that each possible mode would add, all told."""
    worker, timing, tokens = victim.worker, victim.worker.timing, victim.request.kv_tokens
    costs_ms: dict[Mode, float] = {}
    request = victim.request
    if (
        worker.spec.can_evict
        and victim.decodes
        and request.ties
        and (request.tied or request.whole)
    ):
        costs_ms[Mode.EVICT] = timing.prefill_ms(
            0, request.length + victim.unseen_tokens(view.now_s)
        )
        return costs_ms
    if not for_blocks and worker.spec.can_pause:
        costs_ms[Mode.PAUSE] = 0.0
    fits_on_host = worker.host_used + victim.blocks <= worker.spec.host_blocks
    if victim.prefilled and fits_on_host and view.fleet.may_stay(victim):
        costs_ms[Mode.SWAP] = 2 * timing.host.ms(tokens)
    if destination:
        # A move frees its blocks a step later at each end, which an arrival would spend waiting.
        delay_ms = 2 * worker.steps[-1].duration_ms if worker.steps and not for_growth else 0.0
        costs_ms[Mode.MOVE] = destination.worker.timing.link.ms(tokens) + delay_ms
    shared = worker.kv.shared(victim.hashes) * worker.spec.block_tokens
    unseen_ms = (view.now_s - victim.started_s) * 1e3 if victim.writes_unseen else 0.0
    costs_ms[Mode.RECOMPUTE] = unseen_ms + max(
        timing.prefill_ms(min(shared, tokens), tokens), timing.step_ms(StepShape(chunk_tokens=1))
    )
    return costs_ms


def _destination(view: ClusterView, victim: Attempt) -> Candidate | None:
    """Another worker that has room for it now, and nobody more deserving waiting for that."""
    request = victim.request
    able = victim.worker.spec.can_pause and victim.prefilled
    if not able or request.backpressured or request.failed_transfers:
        return None
    eligible = eligibility.destinations(view.fleet, victim)
    candidates = shortlist.likeliest(view, request, eligible)
    candidates += shortlist.fallbacks(view, request, eligible, candidates)
    candidates = [each for each in candidates if not _is_wanted(view, each.worker, request)]
    fit = filter_workers(view, request, candidates, defaultdict(Holdback)).fit
    return score.best(score.own_role_first(score.score(view, request, fit))) if fit else None


def _is_wanted(view: ClusterView, worker: Worker, request: Request) -> bool:
    waiter = view.queues.resumable[worker].first()
    return bool(worker.grants.out_of_blocks or (waiter and waiter.rank() < request.rank()))


def _move(state: SchedulerState, attempt: Attempt, destination: Candidate, reason: Reason) -> None:
    """The room is reserved now. The transfer starts once the attempt stands still."""
    state.nominate(attempt.request, destination)
    attempt.worker.set_leaving(attempt, True)
    if attempt.has_slot:
        _stop(state, attempt, UpdateKind.PAUSED, reason)
    else:
        attempt.request.record(state.now_s, reason)
        state.next.replan()


def _stop(state: SchedulerState, attempt: Attempt, how: UpdateKind, reason: Reason) -> None:
    attempt.worker.order(attempt, how)
    state.set_state(attempt.request, State.YIELDING, reason)
