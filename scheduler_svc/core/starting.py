"""The orders that start or resume a request on a worker that has room for it."""

from math import inf

from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Feature, Grants, Place, Pull, Run, SwapIn, UpdateKind
from scheduler_svc.core.request import Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.states import State
from scheduler_svc.core.worker import Attempt, Worker

_SLOW_TRANSFER = 10  # times its prediction, before the timeout even begins


def next_grant(settings: CoreSettings, request: Request) -> int:
    """A sequence's last token is never fed back, so it needs no KV."""
    return min(request.length + settings.grant_tokens, request.limit) - 1


def blocks_to_start(settings: CoreSettings, request: Request, worker: Worker, decodes: bool) -> int:
    """Its tokens and its first grant, less what it or others already hold there."""
    blocks = worker.blocks_for(next_grant(settings, request) if decodes else request.length)
    attempt = request.attempt
    if attempt and attempt.worker is worker and attempt.blocks:
        return max(0, blocks - attempt.blocks)
    return blocks - worker.kv.pinned(worker.hashes_of(request))


def start(
    books: Books, request: Request, worker: Worker, decodes: bool, *, unasked: bool = False
) -> None:
    """`unasked` is for an engine's own request that is running already, and needs no order."""
    books.drop_claim(request)
    books.tenants.start(request)
    if decodes:
        request.limit = min(request.limit, worker.max_length)
    books.tenants.charge(request, True)
    parked = request.attempt
    if parked and parked.worker is worker:
        attempt, state = parked, _resume(books, parked)
        attempt.decodes = decodes
    else:
        attempt = _place(books, request, worker, decodes)
        if not request.home:
            hand_off, written = not decodes, len(request.output)
            place = Place(attempt.id, request, written, attempt.hashes, hand_off, bool(parked))
            books.order(worker, place)
        elif not unasked:
            books.order(worker, Run(request))
        state = _pull(books, attempt, parked) if parked else State.PREFILLING
    position = next_grant(books.settings, request) if decodes else request.length
    books.occupy(attempt, position)
    books.just_run.add(attempt)
    worker.recount(attempt)
    if decodes:
        grant(books, attempt, position)
    books.set_state(request, state)
    if not parked and worker.spec.self_paced:
        books.lane.prefilled(request, worker.timing.prefill_ms(0, request.length) / 1e3)


def grant(books: Books, attempt: Attempt, position: int) -> None:
    """The blocks must already be the attempt's. For a self-paced worker it is only a reserve."""
    worker, request = attempt.worker, attempt.request
    if attempt.filled and attempt.granted < request.length:
        worker.pace_changed = True
    attempt.granted = position
    if request.flow.tenant.settings.kv_quota_tokens:
        books.tenants.charge(request, True)
    worker.reserve.update(attempt, True)
    if attempt.filled and not attempt.awaits:
        watch_grant(books.settings, attempt)
    if worker.spec.self_paced:
        return
    orders = books.plan.orders.get(worker)
    if orders and isinstance(last := orders[-1], Grants):
        last.attempts.append(attempt.id)
        last.positions.append(position)
    else:
        books.order(worker, Grants([attempt.id], [position]))


def watch_grant(settings: CoreSettings, attempt: Attempt) -> None:
    """A grant is renewed when half of it is left. Until then its tokens are only relayed."""
    request = attempt.request
    early = settings.grant_tokens // 2 if attempt.granted < request.limit - 1 else 0
    attempt.watch_at = attempt.granted - early - request.prompt_tokens


def _place(books: Books, request: Request, worker: Worker, decodes: bool) -> Attempt:
    attempt = Attempt(next(books.attempt_ids), request, worker, worker.hashes_of(request), decodes)
    attempt.started_s, attempt.started_at_tokens = books.now_s, len(request.output)
    attempt.waited_s = books.lane.waited_s(request, books.now_s)
    attempt.reusable = worker.reusable_tokens(request)
    request.attempt = worker.attempts[attempt.id] = attempt
    if request.suspect:
        worker.suspects[attempt] = None
    if Feature.LOGPROBS in request.needs:
        worker.with_logprobs[attempt] = None
    if worker.spec.self_paced:
        attempt.ordered = request.length
    return attempt


def _resume(books: Books, attempt: Attempt) -> State:
    if attempt.host_blocks:
        attempt.awaits = UpdateKind.SWAPPED_IN
        books.order(attempt.worker, SwapIn(attempt.id))
        return State.RESTORING
    return State.DECODING if attempt.filled else State.PREFILLING


def _pull(books: Books, attempt: Attempt, source: Attempt) -> State:
    worker, request = attempt.worker, attempt.request
    request.source = source
    source.leaving = True
    source.worker.recount(source)
    attempt.filled = True
    attempt.awaits = UpdateKind.PULLED
    expected_s = worker.timing.link.ms(request.length) / 1e3
    patience_s = _SLOW_TRANSFER * expected_s + books.settings.transfer_timeout_s
    # A server's transfer cannot be told from its other work, so its worker watches the time.
    books.transfers[request] = inf if worker.spec.self_paced else books.now_s + patience_s
    end = request.length - 1
    books.order(worker, Pull(attempt.id, source.worker, source.id, end, source.ticket))
    return State.TRANSFERRING
