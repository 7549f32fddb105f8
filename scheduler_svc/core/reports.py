"""Checks a worker's report against what it was ordered, and enters it in the books."""

from scheduler_svc.core import prefetch, self_paced
from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import (
    BatchDone,
    Copy,
    ProtocolViolation,
    Report,
    Update,
    UpdateKind,
)
from scheduler_svc.core.preemption import pause_if_held
from scheduler_svc.core.reasons import Note
from scheduler_svc.core.request import Outcome, Request
from scheduler_svc.core.starting import watch_grant
from scheduler_svc.core.states import State
from scheduler_svc.core.worker import Attempt, PendingBatch, Worker

_ENDINGS = (UpdateKind.RELEASED, UpdateKind.FINISHED, UpdateKind.FAILED)


def apply(books: Books, worker: Worker, report: Report) -> None:
    _check_counts(worker, report)
    batch = worker.batches.popleft() if report.batch is not None else None
    worker.batches_done += batch is not None
    completed: list[Request] = []
    try:
        if worker.spec.self_paced:
            self_paced.take_output(books, worker, report, completed)
        else:
            completed += _take_tokens(books, worker, report, batch)
        books.plan.output_tokens += len(report.attempts)
        if batch is not None and report.batch is not None:
            _finish_batch(books, batch, report)
        for update in report.updates:
            _apply_update(books, worker, update, report)
    finally:
        for request in completed:  # normally its worker has said so by now
            if request.state is not State.ENDED:
                books.end(request, Outcome.FINISHED)
    if report.attempts or report.relayed or report.step is not None or batch is not None:
        _note_step(books, worker, report)


def _check_counts(worker: Worker, report: Report) -> None:
    """All that can be checked before anything is believed."""
    if len(report.attempts) != len(report.token_ids):
        counts = f"{len(report.attempts)} attempts and {len(report.token_ids)} token_ids"
        raise ProtocolViolation(f"a report has {counts}")
    stepped = set(report.attempts)
    if worker.spec.self_paced:
        stepped.update(piece.attempt for piece in report.relayed)
    elif report.relayed:
        raise ProtocolViolation("a report has relayed output, and the worker is not self-paced")
    elif len(stepped) != len(report.attempts):
        raise ProtocolViolation("a report has two tokens for one attempt")
    if not worker.attempts.keys() >= stepped:
        raise _unknown(min(stepped - worker.attempts.keys()))
    if report.batch is None:
        return
    if not worker.batches:
        raise ProtocolViolation("a report has a batch, and none was ordered")
    chunks = [chunk for _, chunk in worker.batches[0].chunks]
    if not len(chunks) == len(report.batch.computed) == len(report.batch.fresh):
        raise ProtocolViolation(f"a batch of {len(chunks)} chunks is reported with another count")
    if any(fresh > c.end - c.start for c, fresh in zip(chunks, report.batch.fresh, strict=True)):
        raise ProtocolViolation("a chunk is reported with more fresh tokens than it has")


def _unknown(attempt_id: int) -> ProtocolViolation:
    return ProtocolViolation(f"attempt {attempt_id} was never placed here, or has already ended")


def _take_tokens(
    books: Books, worker: Worker, report: Report, batch: PendingBatch | None
) -> list[Request]:
    """Returns the requests that reached their limit. This loop runs once for every token."""
    attempts, advanced = worker.attempts, books.plan.advanced
    watched: list[tuple[Attempt, int]] = []
    for attempt_id, token in zip(report.attempts, report.token_ids, strict=True):
        attempt = attempts[attempt_id]
        request = attempt.request
        if len(request.output) < attempt.watch_at:
            request.output.append(token)
            flow = request.flow
            flow.served += flow.token_cost
            advanced.append(request)
        elif request.attempt is attempt or not attempt.released:
            watched.append((attempt, token))

    for attempt, _ in watched:
        _check_token(attempt, batch)
    for attempt, token in watched:
        request = attempt.request
        request.output.append(token)
        request.flow.served += request.flow.token_cost
        advanced.append(request)
        if attempt in worker.decoding:
            worker.renewing[attempt] = None
    return [a.request for a, _ in watched if a.request.length >= a.request.limit]


def _check_token(attempt: Attempt, batch: PendingBatch | None) -> None:
    length = attempt.request.length
    arriving = attempt.awaits in (UpdateKind.PULLED, UpdateKind.SWAPPED_IN)
    if arriving or not (attempt.has_slot and attempt.current):
        raise ProtocolViolation(f"attempt {attempt.id} has a token, and is not running")
    if attempt.filled:
        if length > max(attempt.granted, attempt.revoked):
            raise ProtocolViolation(f"attempt {attempt.id} has a token past its grant")
    elif not (batch and any(a is attempt and chunk.end == length for a, chunk in batch.chunks)):
        raise ProtocolViolation(f"attempt {attempt.id} has a token before its last chunk")


def _finish_batch(books: Books, batch: PendingBatch, report: Report) -> None:
    assert isinstance(report.batch, BatchDone)
    books.changed = True
    for (attempt, chunk), computed, fresh in zip(batch.chunks, *report.batch, strict=True):
        worker, request = attempt.worker, attempt.request
        attempt.chunks_in_flight -= 1
        attempt.fresh += fresh
        books.plan.prefilled_tokens += fresh
        if attempt.current and chunk.end < request.length and attempt.id in report.attempts:
            if not attempt.filled:
                _prefilled(books, attempt)
            continue
        if not attempt.current or attempt.released:
            # Whether it ran is unknown if the sequence is gone, and a wrong "no" costs nothing.
            computed = max(computed, chunk.start)
        if computed < chunk.end:
            block_tokens = worker.spec.block_tokens
            lost = attempt.hashes[computed // block_tokens : chunk.end // block_tokens]
            worker.kv.mark_missing(lost)
        if attempt.current and not attempt.filled:
            attempt.computed = min(computed, chunk.end)
            # A last chunk that gave no token has to be run again, like one that was skipped.
            if chunk.end == request.length:
                attempt.computed = min(computed, chunk.end - 1)
            attempt.missed |= attempt.computed < chunk.end
            _rewind_if_missed(attempt)
            books.time_wait(request)
            prefetch.send_ahead(books, attempt)


def _rewind_if_missed(attempt: Attempt) -> None:
    if attempt.missed and not attempt.chunks_in_flight:
        attempt.missed = False
        attempt.ordered = attempt.computed
        attempt.encoded = attempt.reusable = 0


def _prefilled(books: Books, attempt: Attempt) -> None:
    """Its last chunk has given a token."""
    worker, request = attempt.worker, attempt.request
    attempt.filled = True
    if request.first_token_s is None:
        books.begin_answer(attempt)
        request.cached_tokens = min(
            request.prompt_tokens, max(0, request.length - 1 - attempt.fresh)
        )
    worker.recount(attempt)
    if request.state is not State.PREFILLING or request.length == request.limit:
        return
    if attempt.decodes:
        watch_grant(books.settings, attempt)
        worker.renewing[attempt] = None
        books.set_state(request, State.DECODING)
    else:
        books.vacate(attempt, blocks=False)
        books.set_state(request, State.PREFILLED)


def _apply_update(books: Books, worker: Worker, update: Update, report: Report) -> None:
    attempt = worker.attempts.get(update.attempt)
    if attempt is None:
        raise _unknown(update.attempt)
    if update.kind in _ENDINGS:
        _attempt_ended(books, attempt, update, report)
        return
    if attempt.released:
        return  # it crossed the order to release
    if update.kind is UpdateKind.PREFILLED:
        _ready_to_hand_off(books, attempt, update.ticket)
        return
    answers = UpdateKind.PULLED if update.kind is UpdateKind.PULL_FAILED else update.kind
    if answers is not attempt.awaits:
        raise ProtocolViolation(f"attempt {attempt.id} is reported {update.kind}, unasked")
    attempt.awaits = None
    books.changed = True
    if update.kind is not UpdateKind.PAUSED:
        books.plan.copies.append(Copy(update.kind, update.copied_tokens, update.duration_ms))
    if update.kind is UpdateKind.PULL_FAILED:
        attempt.request.failed_transfers += 1
        books.requeue(attempt.request, Note(f"its transfer failed: {update.error}"))
    elif update.kind in (UpdateKind.PAUSED, UpdateKind.SWAPPED_OUT):
        _stopped(books, attempt, update)
    else:
        _arrived(books, attempt, update)


def _attempt_ended(books: Books, attempt: Attempt, update: Update, report: Report) -> None:
    worker, request = attempt.worker, attempt.request
    finished = update.kind is UpdateKind.FINISHED
    could_finish = attempt.decodes if worker.spec.self_paced else attempt.id in report.attempts
    if finished and not could_finish:
        raise ProtocolViolation(f"attempt {attempt.id} is reported finished with no last token")
    # What a passthrough wrote after it was preempted has been discarded, so it starts again.
    counts = (attempt.current or request.source is attempt) and not (
        request.opaque and attempt.released
    )
    if counts and (finished or request.length == request.limit):
        if worker.spec.self_paced and (ran_ms := (books.now_s - attempt.started_s) * 1e3):
            worker.timing.answer.observe(len(request.output) - attempt.started_at_tokens, ran_ms)
        books.close(attempt)
        books.end(request, Outcome.FINISHED)
    elif counts and update.kind is UpdateKind.FAILED:
        books.close(attempt)
        outcome = Outcome.INVALID if update.invalid else Outcome.FAILED
        books.end(request, outcome, f"{worker.name} could not run it: {update.error}")
    else:
        books.attempt_lost(attempt)


def _ready_to_hand_off(books: Books, attempt: Attempt, ticket: bytes) -> None:
    if attempt.decodes or attempt.filled or not attempt.worker.spec.self_paced:
        raise ProtocolViolation(f"attempt {attempt.id} is reported prefilled, unasked")
    attempt.ticket = ticket
    self_paced.prefilled(books, attempt)
    books.vacate(attempt, blocks=False)
    books.set_state(attempt.request, State.PREFILLED)


def _stopped(books: Books, attempt: Attempt, update: Update) -> None:
    request = attempt.request
    swapped = update.kind is UpdateKind.SWAPPED_OUT
    attempt.granted = attempt.revoked = attempt.watch_at = 0
    if swapped:
        attempt.leaving = False
        attempt.worker.timing.host.observe(update.copied_tokens, update.duration_ms)
    elif not attempt.filled:
        attempt.missed = True
        _rewind_if_missed(attempt)
    books.vacate(attempt, blocks=swapped)
    books.set_state(request, State.SWAPPED if swapped else State.PAUSED)


def _arrived(books: Books, attempt: Attempt, update: Update) -> None:
    worker, request = attempt.worker, attempt.request
    rate = worker.timing.link if request.source else worker.timing.host
    rate.observe(update.copied_tokens, update.duration_ms)
    if request.source:
        books.release(request.source)
        request.source, request.failed_transfers = None, 0
        del books.transfers[request]
    books.set_host_blocks(attempt, 0)
    worker.kv.mark_written(attempt.hashes)
    watch_grant(books.settings, attempt)
    books.set_state(request, State.DECODING)
    pause_if_held(books, request)


def _note_step(books: Books, worker: Worker, report: Report) -> None:
    """Learns from the step, and works out when a batch ordered now would start."""
    books.stepped[worker] = None
    worker.pace_changed = True
    step = report.step
    if step is not None:
        worker.steps.append(step)
        worker.timing.observe(step)
    decoded = worker.spec.self_paced or (step is not None and step.shape.decodes)
    if decoded and not worker.starving:
        worker.reserve.went_well()
    ahead_ms = [batch.predicted_ms for batch in worker.batches]
    if not ahead_ms and worker.decoding and step is not None:  # it has begun a step without us
        ahead_ms = [worker.timing.step_ms(step.shape._replace(chunk_tokens=0, chunk_pairs=0.0))]
    worker.steps_ahead = len(ahead_ms)
    worker.free_at_s = books.now_s + sum(ahead_ms) / 1e3
