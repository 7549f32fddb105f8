"""Workers that join, leave, drain or stop making progress, and transfers that hang."""

from collections.abc import Iterable, Iterator

from scheduler_svc.core import intake
from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import UpdateKind, WorkerSpec
from scheduler_svc.core.preemption import try_move
from scheduler_svc.core.reasons import Note
from scheduler_svc.core.request import Outcome, Request
from scheduler_svc.core.states import State
from scheduler_svc.core.worker import Health, Worker

FATAL_DEATHS = 6

_CHECKS_PER_TIMEOUT = 4
_SLOW_STEP = 5  # times its prediction, before the stall timeout even begins
_LONGEST_BAR = 32  # times the stall timeout


def join(books: Books, spec: WorkerSpec, cached_blocks: Iterable[int]) -> Worker:
    worker = Worker(spec, books.settings.reserve_clip_tokens, books.answers, cached_blocks)
    first = not intake.sizes_known(books)
    books.fleet.add(worker)
    books.changed = True
    intake.worker_joined(books, first)
    return worker


def leave(books: Books, worker: Worker) -> None:
    for request in list(worker.own):
        books.end(request, Outcome.CUT_OFF, f"{worker.name} was lost")
    _evacuate(books, worker, f"{worker.name} was lost")
    for attempt in list(worker.attempts.values()):
        books.close(attempt)
    books.fleet.remove(worker)
    worker.forget()
    books.plan.orders.pop(worker, None)
    books.stepped.pop(worker, None)


def _blame(books: Books, request: Request) -> None:
    """Any request that was running may be what killed the worker."""
    progressed = len(request.output) > request.died_at_tokens + 1
    request.deaths = 1 if progressed else request.deaths + 1
    request.died_at_tokens = len(request.output)
    if request.deaths >= FATAL_DEATHS:
        why = f"{request.deaths} workers in a row died while running it, with no progress between"
        books.end(request, Outcome.FAILED, why)


def _evacuate(books: Books, worker: Worker, why: str) -> None:
    books.changed = True
    running = [attempt.request for attempt in (*worker.prefilling, *worker.decoding)]
    _drop_claims(books, worker)
    for attempt in list(worker.attempts.values()):
        request = attempt.request
        if attempt.current and request.source:
            books.return_to_source(request, Note(why))
        elif attempt.current or request.source is attempt:
            books.requeue(request, Note(why))
    for request in running:
        if not request.home and request.state is not State.ENDED:
            _blame(books, request)


def _drop_claims(books: Books, worker: Worker) -> None:
    for request in list(worker.claims):
        books.abandon_claim(request)


def drain(books: Books, worker: Worker) -> None:
    worker.drain_asked = True
    if worker.health is Health.HEALTHY:
        books.fleet.set_health(worker, Health.DRAINING)
        _drop_claims(books, worker)
    books.changed = True


def move_off_draining(books: Books) -> None:
    """Each sequence goes on decoding until another worker has room for it."""
    for worker in books.fleet:
        if worker.health is Health.DRAINING:
            for attempt in sorted(worker.decoding, key=lambda attempt: attempt.request.rank()):
                if attempt.request.state is State.DECODING and books.can_evict([attempt]):
                    try_move(books, attempt, Note(f"{worker.name} is draining"))


def report_drained(books: Books) -> None:
    for worker in books.fleet:
        if not worker.drain_asked or worker.drain_done:
            continue
        for attempt in list(worker.attempts.values()):
            unread = attempt.current and attempt.request.held and not attempt.has_slot
            if unread and books.fleet.decoders(attempt.request, worker.spec.weights):
                # Nobody knows when its client will read again.
                books.requeue(attempt.request, Note(f"{worker.name} is draining"))
                books.try_again = True
        if worker.health is Health.STALLED or not _is_needed(books, worker):
            worker.drain_done = True
            books.plan.drained.append(worker)


def _is_needed(books: Books, worker: Worker) -> bool:
    """An answer that was dropped may have nowhere else to go on."""
    return bool(worker.attempts or worker.claims or worker.own) or any(
        request.state is State.QUEUED and worker in books.fleet.for_prompt(request)
        for request in (*books.restarts, *books.lane.members)
    )


def next_check_s(books: Books) -> float | None:
    if not any(worker.attempts or worker.health is Health.STALLED for worker in books.fleet):
        return None
    period_s = books.settings.stall_timeout_s / _CHECKS_PER_TIMEOUT
    if books.checked_s + period_s <= books.now_s:  # the first work after a quiet spell
        books.checked_s = books.now_s
    return books.checked_s + period_s


def check(books: Books) -> None:
    books.checked_s = books.now_s
    for request in [request for request, at_s in books.transfers.items() if at_s <= books.now_s]:
        request.failed_transfers += 1
        books.requeue(request, Note("its transfer timed out"))
    for worker in books.fleet:
        if worker.health is Health.STALLED:
            _check_recovery(books, worker)
        else:
            _check_progress(books, worker)


def _check_progress(books: Books, worker: Worker) -> None:
    """A worker is stalled once any one thing that it owes has been owed for too long."""
    known = worker.owed_since_s
    worker.owed_since_s = {debt: known.get(debt, books.now_s) for debt in _debts(worker)}
    owed_s = books.now_s - min(worker.owed_since_s.values(), default=books.now_s)
    step_s = max((batch.predicted_ms / 1e3 for batch in worker.batches), default=0.0)
    timeout_s = books.settings.stall_timeout_s
    if owed_s >= timeout_s + _SLOW_STEP * step_s:
        books.fleet.set_health(worker, Health.STALLED)
        worker.barred_until_s = books.now_s + timeout_s * min(2**worker.stalls, _LONGEST_BAR)
        worker.stalls += 1
        _evacuate(books, worker, f"{worker.name} made no progress")


def _debts(worker: Worker) -> Iterator[object]:
    """Its oldest batch, its confirmations and its next tokens. Transfers have their own timers."""
    if worker.batches:
        yield ("batch", worker.batches_done)
    for attempt in worker.stopping:
        if attempt.awaits and not attempt.request.home:  # that one has nowhere else to go
            yield (attempt.id, attempt.awaits, attempt.request.preemptions, attempt.granted)
    for attempt in () if worker.spec.self_paced else worker.decoding:
        if attempt.awaits is not UpdateKind.PULLED and attempt.granted >= attempt.request.length:
            yield (attempt.id, attempt.request.length)


def _check_recovery(books: Books, worker: Worker) -> None:
    """It gets work again only after it has answered for all that it was given."""
    if not (worker.attempts or worker.batches) and books.now_s >= worker.barred_until_s:
        worker.owed_since_s.clear()
        books.fleet.set_health(worker, Health.DRAINING if worker.drain_asked else Health.HEALTHY)
        intake.worker_joined(books, first=False)
