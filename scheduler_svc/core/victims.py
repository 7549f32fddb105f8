"""Picks the least that must yield for a request to fit."""

from math import inf
from typing import NamedTuple

from scheduler_svc.core.admission import Kept, victim_bar
from scheduler_svc.core.books import Books
from scheduler_svc.core.ledger import Freeing
from scheduler_svc.core.request import Request
from scheduler_svc.core.states import State
from scheduler_svc.core.worker import Attempt, Claim, Worker


class Eviction(NamedTuple):
    """Both lists are empty when what is already on its way back is enough."""

    for_blocks: list[Attempt]
    for_slot: list[Attempt]
    short_blocks: int

    def harm(self, now_s: float) -> tuple[float, int, int]:
        """Lower is better: less urgent victims, then fewer, then less of their answers lost."""
        victims = self.for_blocks + self.for_slot
        lost_tokens = sum(attempt.unseen_tokens(now_s) for attempt in victims)
        return (-min((a.request.standing for a in victims), default=inf), len(victims), lost_tokens)


def choose(
    books: Books, worker: Worker, request: Request, need: Claim, kept: Kept
) -> Eviction | None:
    """None if all possible victims together would not be enough."""
    freeing = worker.returning_blocks(worker.hashes_of(request))
    # Room that is kept for others is no use to it, but it need not free any for them either.
    spare = worker.free_blocks + freeing.blocks
    short_blocks = need.blocks - spare + min(kept.blocks, max(0, spare))
    if not need.blocks:
        short_blocks = 0
    has_slot = worker.free_slots + worker.returning_slots() > kept.slots
    if short_blocks <= 0 and has_slot:
        return Eviction([], [], 0)

    candidates = _candidates(books, worker, request)
    for_blocks = _free_blocks(candidates, freeing, short_blocks)
    if for_blocks is None:
        return None
    if has_slot or any(attempt.has_slot for attempt in for_blocks):
        return Eviction(for_blocks, [], short_blocks)
    runner = next((attempt for attempt in candidates if attempt.has_slot), None)
    if runner is None:
        return None
    if short_blocks > 0:  # the runner's blocks may make the others needless
        freeing = worker.returning_blocks(worker.hashes_of(request))
        if _free_blocks([runner], freeing, short_blocks):
            return Eviction([runner], [], short_blocks)
    return Eviction(for_blocks, [runner], max(0, short_blocks))


def _candidates(books: Books, worker: Worker, request: Request) -> list[Attempt]:
    """Least urgent first, and among equals the one that loses least."""
    bar = victim_bar(books, request)
    # On a worker where nothing runs, no room will ever come free by itself. There the order
    # decides among those that wait, whatever the threshold.
    stuck = not (worker.runners or worker.stopping or worker.claims)
    if not stuck and max(worker.holders, default=bar) <= bar:
        return []
    candidates = [
        attempt
        for attempt in worker.attempts.values()
        if attempt.blocks
        and not attempt.stopping
        and attempt.request is not request
        and attempt.request.state is not State.RESTORING
        and (attempt.request.standing > bar or (stuck and _waits_behind(books, attempt, request)))
    ]
    candidates.sort(
        key=lambda a: (
            -a.request.standing,
            a.request.kv_tokens + a.unseen_tokens(books.now_s),
            -a.request.serial,
        )
    )
    return candidates


def _waits_behind(books: Books, attempt: Attempt, request: Request) -> bool:
    """One that only waits to be handed off will go unpushed, unless the request blocks it."""
    other = attempt.request
    stays = not attempt.filled or books.fleet.may_stay(attempt)
    blocked = request.queue is not None and other.queue is request.queue
    return (stays or blocked) and not other.claim and other.rank() > request.rank()


def _free_blocks(candidates: list[Attempt], freeing: Freeing, short: int) -> list[Attempt] | None:
    if short <= 0:
        return []
    if sum(attempt.blocks for attempt in candidates) < short:
        return None
    enough = freeing.blocks + short
    picked: list[Attempt] = []
    for attempt in candidates:
        picked.append(attempt)
        freeing.add(attempt.hashes, attempt.blocks)
        if freeing.blocks >= enough:
            break
    else:
        return None
    for attempt in picked[-2::-1]:  # spare those that later picks made needless, most urgent first
        freeing.remove(attempt.hashes, attempt.blocks)
        if freeing.blocks >= enough:
            picked.remove(attempt)
        else:
            freeing.add(attempt.hashes, attempt.blocks)
    return picked
