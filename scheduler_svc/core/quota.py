"""Keeps each tenant within its KV quota, by preempting its own requests."""

from collections.abc import Iterable

from scheduler_svc.core.admission import victim_bar
from scheduler_svc.core.books import Books
from scheduler_svc.core.preemption import count_preemption
from scheduler_svc.core.reasons import Displaced, Mode, Preempted
from scheduler_svc.core.request import Request
from scheduler_svc.core.tenants import Tenant


def make_room(books: Books, winner: Request, short_tokens: float) -> bool:
    """Drops the tenant's own less urgent requests, if that makes enough of its quota free."""
    tenant, bar = winner.flow.tenant, victim_bar(books, winner)
    candidates = [request for request in tenant.charges if request.standing > bar]
    candidates.sort(key=lambda request: (-request.standing, request.length))
    victims = _enough(tenant, candidates, short_tokens)
    if sum(map(tenant.charges.__getitem__, victims)) < short_tokens or not _can_drop(
        books, victims
    ):
        return False
    winner.record(books.now_s, Displaced(tuple(victim.as_other() for victim in victims), 0))
    _drop(books, victims, winner, short_tokens, for_growth=False)
    return True


def enforce(books: Books) -> None:
    """When answers outgrow a quota, the last in the order yield. The first never does."""
    for tenant in list(books.tenants.over_quota):
        first, *others = sorted(tenant.charges, key=Request.rank_as_holder)
        candidates = (request for request in reversed(others) if not request.committed)
        short_tokens = -tenant.spare_tokens
        victims = _enough(tenant, candidates, short_tokens)
        if _can_drop(books, victims):
            _drop(books, victims, first, short_tokens, for_growth=True)


def _enough(tenant: Tenant, candidates: Iterable[Request], short_tokens: float) -> list[Request]:
    victims = []
    for request in candidates:
        if short_tokens <= 0:
            break
        victims.append(request)
        short_tokens -= tenant.charges[request]
    return victims


def _can_drop(books: Books, victims: list[Request]) -> bool:
    return books.can_evict(request.attempt for request in victims if request.attempt)


def _drop(
    books: Books, victims: list[Request], winner: Request, short_tokens: float, for_growth: bool
) -> None:
    for victim in victims:
        reason = None
        if victim.attempt:
            worker = victim.attempt.worker
            blocks = worker.blocks_for(int(short_tokens))
            reason = Preempted(
                Mode.RECOMPUTE, winner.as_other(), blocks, {}, for_growth, worker.name
            )
            count_preemption(books, victim, reason)
        books.requeue(victim, reason)
