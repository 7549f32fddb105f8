"""Whether a worker has room for a request, now and as its answers grow."""

from dataclasses import dataclass
from math import ceil, inf

from scheduler_svc.core.books import Books
from scheduler_svc.core.reasons import Cause, Wait
from scheduler_svc.core.request import Request
from scheduler_svc.core.starting import next_grant
from scheduler_svc.core.worker import Attempt, Claim, Worker

_HAND_OFF_STEPS = 4  # allowed between being admitted and decoding, besides the prefill


@dataclass(slots=True)
class Kept:
    """Room on one worker that is kept for requests earlier in the order, which still wait."""

    blocks: int = 0
    slots: int = 0
    # Only a request more urgent than this may look for room here at all. That happens when the
    # earlier one is ahead by being overdue.
    closed_from: float = inf
    behind: Request | None = None


def victim_bar(books: Books, request: Request) -> float:
    """Whoever's standing is above this may be displaced by the request."""
    return request.urgency + books.settings.preemption_threshold


def has_victims(books: Books, worker: Worker, request: Request) -> bool:
    return max(worker.holders, default=-inf) > victim_bar(books, request)


def barred(worker: Worker, request: Request, kept: Kept) -> Wait | None:
    """What keeps it off this worker, however much room there is."""
    if kept.behind and request.urgency >= kept.closed_from:
        return Wait(Cause.BEHIND, worker.name, behind=kept.behind.as_other())
    if request.suspect:
        others = (*(a.request for a in worker.suspects if a.has_slot), *worker.claims)
        if any(other.suspect and other is not request for other in others):
            return Wait(Cause.SUSPECT, worker.name)
    return None


def lack_now(worker: Worker, need: Claim, kept: Kept) -> Wait | None:
    """The one kind of verdict that preemption can answer."""
    short = need.blocks - max(0, worker.free_blocks - kept.blocks)
    if short > 0:
        return Wait(Cause.KV, worker.name, short)
    if worker.free_slots <= kept.slots:
        return Wait(Cause.SLOTS, worker.name)
    return None


def lack_later(books: Books, worker: Worker, request: Request, need: Claim) -> Wait | None:
    """Whether it would crowd out the requests that it cannot displace. The rest do not count."""
    if request.promoted or not worker.runners:
        return None
    reserve = worker.reserve
    own_tokens = 0.0
    if need.decodes:
        own_tokens = reserve.expected_of(request, next_grant(books.settings, request))
    growth = (reserve.expected_tokens + own_tokens) / worker.spec.block_tokens
    short = need.blocks + growth - worker.free_blocks
    could_be_less = reserve.certain_tokens or request.ignore_eos or worker.stopping
    if short > 0 and (could_be_less or has_victims(books, worker, request)):
        short = _peak_short(books, worker, request, need, own_tokens)
    return Wait(Cause.KV_FORECAST, worker.name, ceil(short)) if short > 0 else None


def _peak_short(
    books: Books, worker: Worker, request: Request, need: Claim, own_tokens: float
) -> float:
    """Plays the answers forward. Those of known length end, and give their blocks back."""
    bar = victim_bar(books, request)
    gone = worker.returning_blocks(worker.hashes_of(request))
    peers: list[Attempt] = []
    for attempt in worker.attempts.values():
        if not attempt.blocks or attempt.leaving or attempt.request is request:
            continue
        if attempt.request.standing > bar:
            gone.add(attempt.hashes, attempt.blocks)
        elif attempt.has_slot:
            peers.append(attempt)
    if not peers:
        return 0

    guessed_tokens = 0.0
    known: list[_Known] = []
    for peer in peers:
        if peer.decodes and peer.request.ignore_eos:
            own_blocks = peer.blocks - worker.kv.shared(peer.hashes)
            known.append(_known(worker, peer.request, peer.reserved, own_blocks, peer.filled))
        else:
            guessed_tokens += peer.reserved * worker.reserve.ratio
    if need.decodes and request.ignore_eos:
        known.append(_known(worker, request, own_tokens, need.blocks, filled=False))
    else:
        guessed_tokens += own_tokens

    spare = worker.free_blocks + gone.blocks - need.blocks
    lead_tokens = books.settings.grant_tokens // 2 + worker.spec.block_tokens
    peak_tokens = _peak_growth(known, lead_tokens, worker.spec.block_tokens)
    return (guessed_tokens + peak_tokens) / worker.spec.block_tokens - spare


# Steps until it has ended at the latest, tokens not yet granted, and blocks that only it holds.
_Known = tuple[int, float, int]


def _known(worker: Worker, request: Request, to_go: float, blocks: int, filled: bool) -> _Known:
    steps = request.limit - request.length
    if not filled:
        steps += _HAND_OFF_STEPS + request.unfilled_tokens // worker.spec.batch_tokens
    return (steps, to_go, blocks)


def _peak_growth(known: list[_Known], lead_tokens: int, block_tokens: int) -> float:
    """The most that these answers ever add to today's use. It peaks just before one ends."""
    known.sort()
    peak, freed_tokens = 0.0, 0
    to_go = sum(tokens for _, tokens, _ in known)
    for ended, (steps, tokens, blocks) in enumerate(known):
        others = len(known) - ended - 1
        to_go -= tokens
        peak = max(peak, tokens + min(to_go, others * (steps + lead_tokens)) - freed_tokens)
        freed_tokens += blocks * block_tokens
    return peak


def decode_is_full(books: Books, request: Request) -> bool:
    """With strict roles, a prompt is not prefilled until a decode slot is in prospect for it.

    Otherwise its client would get one token and then a long silence.
    """
    if books.settings.lending or request.promoted or request.limit == request.length + 1:
        return False
    bar = victim_bar(books, request)
    decoders = books.fleet.decoders(request, request.weights)
    slots = sum(worker.spec.max_sequences for worker in decoders)
    for worker in books.fleet.healthy:
        if worker in decoders:
            takers = worker.runners
        elif any(worker.spec.weights == decoder.spec.weights for decoder in decoders):
            takers = worker.holders
        else:
            continue
        slots -= sum(count for standing, count in takers.items() if standing <= bar)
        slots -= sum(not other.attempt and other.standing <= bar for other in worker.claims)
    return bool(decoders) and slots <= 0
