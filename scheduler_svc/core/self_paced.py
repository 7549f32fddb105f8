"""Output of workers that make their own batches, and the requests that such an engine brings.

They obey no grants. The books still extend each sequence's grant ahead of it, as a reserve of KV,
so that admission and preemption work as for any other worker.
"""

from itertools import repeat

from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Feature, OwnEvent, ProtocolViolation, Report, UpdateKind
from scheduler_svc.core.reasons import Note
from scheduler_svc.core.request import Outcome, Request
from scheduler_svc.core.starting import start
from scheduler_svc.core.states import State
from scheduler_svc.core.worker import Attempt, Worker


def take_output(books: Books, worker: Worker, report: Report, completed: list[Request]) -> None:
    """Adds the requests that reach their limit to `completed`, even if it then raises."""
    for attempt_id, token in zip(report.attempts, report.token_ids, strict=True):
        attempt = _writing(worker.attempts[attempt_id], Feature.TOKENS)
        request = attempt.request
        if not attempt.current:
            continue
        if request.length >= request.limit:
            raise ProtocolViolation(f"attempt {attempt_id} has a token past its max_tokens")
        request.output.append(token)
        books.plan.advanced.append(request)
        _advanced(books, attempt, 1)
        if request.length == request.limit:
            completed.append(request)
    for attempt_id, output_tokens, piece in report.relayed:
        attempt = _writing(worker.attempts[attempt_id], Feature.PASSTHROUGH)
        if attempt.released:
            continue  # it was preempted just before its first output, and will start again
        request = attempt.request
        if not request.committed:
            request.committed = True
            worker.recount(attempt)
        books.plan.relayed.append((request, piece))
        count(books, request, output_tokens)


def count(books: Books, request: Request, output_tokens: int) -> None:
    """An opaque answer has grown. It is kept short of its limit, as only its engine ends it."""
    new = max(
        0, min(output_tokens, request.limit - request.prompt_tokens - 1) - len(request.output)
    )
    books.plan.output_tokens += new
    if request.attempt:
        request.output.extend(repeat(0, new))
        _advanced(books, request.attempt, new)
    elif new:
        with books.reordering(request):
            request.output.extend(repeat(0, new))


def own_event(books: Books, request: Request, event: OwnEvent) -> None:
    worker = request.home
    assert worker is not None
    # It may have been given leave again before the engine confirmed that it lost the last.
    attempts = [a for a in worker.stopping if a.request is request and not a.current]
    attempts += [request.attempt] if request.attempt else []
    if event is OwnEvent.STARTED:
        if not attempts:  # otherwise the orders on their way will settle it
            request.record(books.now_s, Note(f"{worker.name} started it unasked"))
            start(books, request, worker, decodes=True, unasked=True)
    elif event is not OwnEvent.STOPPED:
        for attempt in attempts:
            books.close(attempt)
        books.end(request, Outcome.FINISHED if event is OwnEvent.FINISHED else Outcome.CANCELLED)
    elif attempts:
        books.attempt_lost(attempts[0])


def _writing(attempt: Attempt, kind: Feature) -> Attempt:
    if kind not in attempt.request.needs:
        raise ProtocolViolation(f"attempt {attempt.id} has output of the wrong kind")
    if not attempt.decodes or attempt.awaits is UpdateKind.PULLED:
        raise ProtocolViolation(f"attempt {attempt.id} has output, and is not running")
    return attempt


def _advanced(books: Books, attempt: Attempt, tokens: int) -> None:
    worker, request = attempt.worker, attempt.request
    request.flow.served += tokens * request.flow.token_cost
    if request.first_token_s is None:
        books.begin_answer(attempt)
    if not attempt.filled:
        prefilled(books, attempt)
        if request.state is State.PREFILLING:
            books.set_state(request, State.DECODING)
    if len(request.output) > attempt.watch_at and attempt in worker.decoding:
        worker.renewing[attempt] = None
    books.stepped[worker] = None


def prefilled(books: Books, attempt: Attempt) -> None:
    attempt.filled = True
    attempt.worker.recount(attempt)
    attempt.request.flow.served += attempt.ordered * attempt.request.flow.token_cost
    books.plan.prefilled_tokens += attempt.ordered
    books.changed = True
