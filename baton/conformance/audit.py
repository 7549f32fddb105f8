"""What holds for every report, whichever rule is being checked. Each function raises Broken."""

import math

from baton.conformance.attempt import (
    FAILED,
    FINISHED,
    KIND_NAMES,
    PAUSED,
    PULL_FAILED,
    PULLED,
    RELEASED,
    SWAPPED_IN,
    SWAPPED_OUT,
    Attempt,
)
from baton.conformance.books import Books
from baton.conformance.results import Broken
from baton.v1 import worker_pb2 as pb

MAX_TICKET_BYTES = 2**20
MAX_REPLY_PIECES = 2**16


def audit(books: Books, report: pb.Report) -> None:
    """Enters the report in the books, in the order of its fields."""
    self_paced = books.hello.abilities.self_paced
    _check_duration("step.duration_ms", report.step.duration_ms)
    chunks = _take_batch(books, report.batch) if report.HasField("batch") else []
    sampled = _take_tokens(books, report, chunks)
    _take_logprobs(sampled, report)
    for relayed in report.relayed:
        _take_reply(books.find(relayed.attempt, "a reply"), relayed)
    for update in report.updates:
        _take_update(books, update)
    if report.HasField("own"):
        if not self_paced:
            raise Broken("It reported `own` requests, which needs `abilities.self_paced`.")
        books.own.audit(report.own)
    for attempt in sampled:
        if attempt.completed_by and not (attempt.ended or self_paced):
            raise Broken(
                f"It sampled {attempt.completed_by} for {attempt}, and did not report FINISHED. "
                "Put that update in the same report as the token."
            )


def _check_duration(field: str, duration_ms: float) -> None:
    if not (math.isfinite(duration_ms) and duration_ms >= 0):
        raise Broken(f"It reported a {field} of {duration_ms}. A time is finite, and 0 or more.")


def _take_batch(books: Books, done: pb.BatchDone) -> list[pb.Chunk]:
    if not books.batches:
        raise Broken(
            "It reported a BatchDone while no Batch was outstanding. Report each Batch once, and "
            "leave `batch` unset in other reports."
        )
    chunks = list(books.batches.popleft().chunks)
    if not len(chunks) == len(done.computed) == len(done.fresh):
        raise Broken(
            f"The oldest Batch has {len(chunks)} chunks, and its BatchDone has "
            f"{len(done.computed)} computed and {len(done.fresh)} fresh. Give one of each for "
            "every chunk, skipped or not."
        )
    for chunk, fresh in zip(chunks, done.fresh, strict=True):
        if fresh > chunk.end - chunk.start:
            raise Broken(
                f"It reported {fresh} fresh tokens for the chunk {chunk.start}:{chunk.end} of the "
                "oldest Batch. Run batches in order, and compute nothing outside a chunk."
            )
    books.batches_done.append(done)
    return chunks


def _take_tokens(books: Books, report: pb.Report, chunks: list[pb.Chunk]) -> list[Attempt]:
    model, self_paced = books.hello.model, books.hello.abilities.self_paced
    if len(report.attempts) != len(report.token_ids):
        counts = f"{len(report.attempts)} attempts and {len(report.token_ids)} token_ids"
        raise Broken(f"A report has {counts}. Give one attempt for each token.")
    if len(set(report.attempts)) < len(report.attempts) and not self_paced:
        raise Broken("A report has two tokens for one attempt. Send one report after each step.")
    sampled = []
    for id, token in zip(report.attempts, report.token_ids, strict=True):
        attempt = books.find(id, "a token")
        if not 0 <= token < model.vocab_size:
            raise Broken(
                f"It sampled the token {token}, and its vocab_size is {model.vocab_size}. Token "
                "ids run from 0 to one below that."
            )
        _check_may_speak(attempt, relayed=False)
        if not self_paced:
            _check_leave(attempt, chunks)
        attempt.output.append(token)
        attempt.has_kv = True
        sampled.append(attempt)
    return sampled


def _check_may_speak(attempt: Attempt, relayed: bool) -> None:
    if relayed != attempt.place.HasField("passthrough"):
        raise Broken(
            f"It gave {attempt} the wrong kind of output. One with a Passthrough gets `relayed`, "
            "and any other gets tokens."
        )
    if attempt.place.hand_off:
        raise Broken(f"It gave output for {attempt}, placed with `hand_off`. Compute only its KV.")
    if attempt.awaits in (PULLED, SWAPPED_IN):
        name = KIND_NAMES[attempt.awaits]
        raise Broken(
            f"It gave output for {attempt} before {name}. Updates are read after tokens, so send "
            f"{name} in an earlier report."
        )
    if attempt.state == PULL_FAILED:
        raise Broken(f"It gave output for {attempt} after PULL_FAILED. Hold it until released.")
    if attempt.completed_by:
        raise Broken(
            f"It went on with {attempt} after {attempt.completed_by}. End it there, with FINISHED."
        )


def _check_leave(attempt: Attempt, chunks: list[pb.Chunk]) -> None:
    if not attempt.has_kv:
        if not any(c.attempt == attempt.id and c.end == attempt.length for c in chunks):
            raise Broken(
                f"It sampled a first token for {attempt} in a report with no BatchDone for its "
                "last chunk. Run batches oldest first, and report each with the tokens it gave."
            )
    elif attempt.length > attempt.grant and attempt.revoked_by:
        raise Broken(
            f"It went on with {attempt} after {attempt.revoked_by}, which revokes the grant. The "
            "sequence stands still until its next one."
        )
    elif attempt.length > attempt.grant:
        raise Broken(
            f"It stepped {attempt} to {attempt.length} tokens of KV, past its grant of "
            f"{attempt.grant}. Step a sequence only while it holds fewer than its position."
        )


def _take_logprobs(sampled: list[Attempt], report: pb.Report) -> None:
    owed = [attempt for attempt in sampled if attempt.place.sampling.HasField("logprobs")]
    if len(owed) != len(report.logprobs):
        raise Broken(
            f"A report has {len(report.logprobs)} logprobs, and {len(owed)} of its tokens ask for "
            "them. Give one for each token whose sequence sets `sampling.logprobs`, even to 0."
        )
    for attempt, logprobs in zip(owed, report.logprobs, strict=True):
        attempt.logprobs.append(logprobs)


def _take_reply(attempt: Attempt, relayed: pb.Relayed) -> None:
    _check_may_speak(attempt, relayed=True)
    status = relayed.reply.status
    if not attempt.reply and not 100 <= status <= 599:
        raise Broken(f"The first piece of a reply has the status {status}. Give the server's.")
    if attempt.reply and (status or relayed.reply.content_type):
        raise Broken("A later piece of a reply has a status or a type. Only the first has those.")
    if len(attempt.reply) >= MAX_REPLY_PIECES:
        raise Broken(f"The reply to {attempt} has {MAX_REPLY_PIECES:,} pieces, and no end.")
    attempt.reply.append(relayed.reply)


def _take_update(books: Books, update: pb.Update) -> None:
    if (name := KIND_NAMES.get(update.kind)) is None:
        raise Broken(f"It reported an Update of kind {update.kind}, which is not valid.")
    attempt = books.find(update.attempt, name)
    _check_duration("duration_ms", update.duration_ms)
    if len(update.ticket) > MAX_TICKET_BYTES:
        raise Broken(f"A ticket has {len(update.ticket):,} bytes, and the limit is 1 MiB.")
    if update.kind == FINISHED:
        _check_finished(attempt)
    elif update.kind not in (RELEASED, FAILED):
        if attempt.awaits != (PULLED if update.kind == PULL_FAILED else update.kind):
            raise Broken(f"It reported {name} for {attempt}, and no order had asked for that.")
        attempt.awaits = None
    attempt.updates.append(update)
    attempt.has_kv |= update.kind == PULLED
    if update.kind in (PAUSED, SWAPPED_OUT):
        attempt.grant = 0


def _check_finished(attempt: Attempt) -> None:
    if attempt.place.HasField("passthrough"):
        if not attempt.reply:
            raise Broken(f"It reported FINISHED for {attempt} before any of the server's reply.")
    elif not attempt.completed_by:
        raise Broken(
            f"It reported FINISHED for {attempt} after {len(attempt.answer)} of "
            f"{attempt.place.sampling.max_tokens} tokens, with no stop token. Count `max_tokens` "
            "from `prompt_tokens`, stop only on `stop_token_ids`, and report the last token too."
        )
