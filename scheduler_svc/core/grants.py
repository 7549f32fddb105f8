"""Extends grants before they run out, and makes somebody yield when KV has."""

from math import inf

from scheduler_svc.core import easing, hurry
from scheduler_svc.core.books import Books
from scheduler_svc.core.ledger import Freeing
from scheduler_svc.core.preemption import preempt
from scheduler_svc.core.starting import grant, next_grant
from scheduler_svc.core.states import State
from scheduler_svc.core.worker import Attempt, Worker

# A victim takes a step or two to leave, so it is picked this many tokens before a grant ends.
_LEAD_TOKENS = 3


def renew(books: Books, worker: Worker) -> None:
    worker.starving.clear()
    hurry.review(books, worker)
    still_eased = worker.batches and worker not in books.stepped
    if not worker.renewing and (still_eased or not worker.eased):
        return
    unslowed_ms = easing.loosest_unslowed_ms(books, worker)
    attempts = [a for a in worker.renewing if a not in worker.eased and a not in worker.aside]
    turn_s = books.now_s if unslowed_ms < inf else inf
    attempts += [attempt for attempt, at_s in worker.eased.items() if at_s <= turn_s]
    worker.renewing.clear()
    if worker.free_blocks < len(attempts) * (worker.blocks_for(books.settings.grant_tokens) + 1):
        attempts.sort(key=lambda attempt: attempt.request.rank())
    for attempt in attempts:
        slow = attempt.request.tpot_slo_ms > unslowed_ms
        eased = easing.eased_grant(books, attempt) if slow else None
        if eased and _extend(books, attempt, eased):
            continue
        worker.eased.pop(attempt, None)
        if eased or not _extend(books, attempt, next_grant(books.settings, attempt.request)):
            worker.renewing[attempt] = None
    for waiting, attempt in enumerate(worker.starving, 1):
        if attempt in worker.decoding:
            _make_room(books, attempt, waiting)


def _extend(books: Books, attempt: Attempt, wanted: int) -> bool:
    """Grants as much as there are blocks for, and says whether that was all."""
    worker, request = attempt.worker, attempt.request
    affordable = (attempt.blocks + max(0, worker.free_blocks)) * worker.spec.block_tokens
    position = min(wanted, affordable)
    if position > attempt.granted:
        if (more := worker.blocks_for(position) - attempt.blocks) > 0:
            worker.kv.grow(more)
            attempt.blocks += more
        grant(books, attempt, position)
    if position < wanted and position - (request.length - 1) <= _LEAD_TOKENS:
        worker.starving.append(attempt)
    return position == wanted


def _make_room(books: Books, needy: Attempt, blocks: int) -> None:
    """The last in the order yields, whatever the threshold, until `blocks` are on their way."""
    worker = needy.worker
    coming = worker.returning_blocks()
    while (short := blocks - worker.free_blocks - coming.blocks) > 0:
        holders = [a for a in worker.attempts.values() if a.blocks and not a.leaving]
        holders.sort(key=lambda attempt: attempt.request.rank_as_holder())
        if len(holders) < 2 or not _may_yield(holders[-1]) or not books.can_evict(holders[-1:]):
            return
        victim = holders[-1]
        equals = victim.request.standing <= needy.request.standing
        if equals and _about_to_finish(worker, holders) >= short:
            return
        # One that has to yield for its own growth makes way for the first.
        winner = holders[0] if victim is needy else needy
        coming.add(victim.hashes, victim.blocks)
        worker.reserve.forced_eviction()
        preempt(books, victim, winner.request, short, for_growth=True)
        if victim is needy:
            return


def _may_yield(attempt: Attempt) -> bool:
    """A resumed request writes a token before growth can take it again, so nothing thrashes."""
    request = attempt.request
    if request.committed or request.state in (State.YIELDING, State.RESTORING):
        return False
    return not attempt.has_slot or len(request.output) > request.yielded_at_tokens


def _about_to_finish(worker: Worker, holders: list[Attempt]) -> int:
    """Blocks of sequences that are granted to their end, and so will return them unasked."""
    freeing = Freeing(worker.kv)
    for attempt in holders:
        if attempt in worker.decoding and attempt.granted == attempt.request.limit - 1:
            freeing.add(attempt.hashes, attempt.blocks)
    return freeing.blocks
