"""Makes a victim yield in the cheapest way that it can survive."""

from functools import partial

from baton.costs import StepShape
from scheduler_svc.core import admission, placement
from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Pause, SwapOut, UpdateKind
from scheduler_svc.core.reasons import Cause, Mode, Preempted, Reason, Wait
from scheduler_svc.core.request import Request
from scheduler_svc.core.states import State
from scheduler_svc.core.worker import Attempt


def preempt(
    books: Books, victim: Attempt, winner: Request, short_blocks: int, *, for_growth: bool = False
) -> None:
    """With `short_blocks` the victim's blocks are wanted, and otherwise only its slot."""
    request = victim.request
    books.abandon_claim(request)
    why = partial(
        Preempted,
        winner=winner.as_other(),
        short_blocks=short_blocks,
        for_growth=for_growth,
        worker=victim.worker.name,
    )
    if request.state is State.TRANSFERRING:
        reason = count_preemption(books, request, why(Mode.PAUSE, costs_ms={Mode.PAUSE: 0.0}))
        books.return_to_source(request, reason)
        return

    may_move = books.settings.preemption_mode in ("auto", "move")
    destination = _destination(books, victim) if may_move else None
    # A move frees its blocks a step later at each end, which an arrival would spend waiting.
    steps = victim.worker.steps
    move_delay_ms = 2 * steps[-1].duration_ms if steps and not for_growth else 0.0
    costs_ms = _costs_ms(books, victim, short_blocks > 0, destination, move_delay_ms)
    forced = books.settings.preemption_mode
    mode = Mode(forced) if forced in costs_ms else min(costs_ms, key=costs_ms.__getitem__)
    reason = count_preemption(books, request, why(mode, costs_ms=costs_ms))
    if mode is Mode.PAUSE:
        _pause(books, victim, reason)
    elif mode is Mode.SWAP:
        _swap_out(books, victim, reason)
    elif mode is Mode.MOVE and destination:
        _move(books, victim, destination, reason)
    else:
        _drop(books, victim, reason)


def try_move(books: Books, attempt: Attempt, reason: Reason) -> None:
    """Moves it if another worker has room now."""
    if destination := _destination(books, attempt):
        _move(books, attempt, destination, reason)


def count_preemption(books: Books, victim: Request, reason: Preempted) -> Preempted:
    victim.preemptions += 1
    victim.yielded_at_tokens = len(victim.output)
    books.preemptions += 1
    books.plan.preempted.append((victim, reason))
    return reason


def _pause(books: Books, attempt: Attempt, reason: Reason) -> None:
    """Stops a running attempt. On a worker that cannot pause, it is dropped."""
    if not attempt.worker.spec.can_pause:
        _drop(books, attempt, reason)
        return
    attempt.awaits = UpdateKind.PAUSED
    attempt.worker.recount(attempt)
    books.order_out(attempt, Pause(attempt.id))
    books.set_state(attempt.request, State.YIELDING, reason)


def set_held(books: Books, request: Request, held: bool) -> None:
    if request.opaque:
        return  # it could not be resumed, or has no client here
    if held:
        books.abandon_claim(request)
    with books.reordering(request):
        request.held = held
        if held:
            books.lane.discard(request)
    books.changed = True
    pause_if_held(books, request)


def pause_if_held(books: Books, request: Request) -> None:
    if request.held and request.attempt and request.state in (State.PREFILLING, State.DECODING):
        _pause(books, request.attempt, Wait(Cause.READER))


def _costs_ms(
    books: Books,
    victim: Attempt,
    for_blocks: bool,
    destination: placement.Option | None,
    move_delay_ms: float,
) -> dict[Mode, float]:
    """The time that each possible mode would add, all told."""
    worker, timing = victim.worker, victim.worker.timing
    tokens = victim.request.kv_tokens
    unseen_ms = (books.now_s - victim.started_s) * 1e3 if victim.writes_unseen else 0.0
    costs_ms: dict[Mode, float] = {}
    if not for_blocks and worker.spec.can_pause:
        costs_ms[Mode.PAUSE] = 0.0
    fits_on_host = worker.host_used + victim.blocks <= worker.spec.host_blocks
    if victim.filled and fits_on_host and books.fleet.may_stay(victim):
        costs_ms[Mode.SWAP] = 2 * timing.host.ms(tokens)
    if destination:
        costs_ms[Mode.MOVE] = destination.worker.timing.link.ms(tokens) + move_delay_ms
    shared = worker.kv.shared(victim.hashes) * worker.spec.block_tokens
    costs_ms[Mode.RECOMPUTE] = unseen_ms + max(
        timing.prefill_ms(min(shared, tokens), tokens), timing.step_ms(StepShape(chunk_tokens=1))
    )
    return costs_ms


def _destination(books: Books, victim: Attempt) -> placement.Option | None:
    """Another worker that has room for it now, and nobody more deserving waiting for that."""
    request = victim.request
    able = victim.worker.spec.can_pause and victim.filled
    if not able or request.held or request.failed_transfers:
        return None
    options = []
    nothing_kept = admission.Kept()
    for worker in books.fleet.destinations(victim):
        option = placement.need_on(books, request, worker, decodes=True)
        waiter = books.fleet.parked[worker].first()
        if not (
            worker.starving
            or (waiter and waiter.rank() < request.rank())
            or admission.barred(worker, request, nothing_kept)
            or admission.lack_now(worker, option.need, nothing_kept)
            or admission.lack_later(books, worker, request, option.need)
        ):
            options.append(option)
    placement.weigh(books, request, options)
    return placement.best(placement.shortlist(options)) if options else None


def _swap_out(books: Books, attempt: Attempt, reason: Reason) -> None:
    books.set_host_blocks(attempt, attempt.blocks)
    attempt.awaits = UpdateKind.SWAPPED_OUT
    attempt.leaving = True
    attempt.decodes = True  # it can come back only here
    attempt.worker.recount(attempt)
    books.order_out(attempt, SwapOut(attempt.id))
    books.set_state(attempt.request, State.YIELDING, reason)


def _move(books: Books, attempt: Attempt, destination: placement.Option, reason: Reason) -> None:
    """The room is claimed now. The transfer starts once the attempt stands still."""
    books.claim(attempt.request, destination.worker, destination.need)
    attempt.leaving = True
    if attempt.has_slot:
        _pause(books, attempt, reason)
    else:
        attempt.worker.recount(attempt)
        attempt.request.record(books.now_s, reason)
        books.changed = True


def _drop(books: Books, attempt: Attempt, reason: Reason) -> None:
    if attempt.has_slot:  # tokens may still be on their way, and it may even finish
        books.release(attempt)
        books.set_state(attempt.request, State.YIELDING, reason)
    else:
        books.requeue(attempt.request, reason)
