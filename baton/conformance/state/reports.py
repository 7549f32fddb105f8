"""What holds for every report, whichever rule is being checked. Each function raises Violation."""

import math

from baton.conformance.results import Violation
from baton.conformance.state.attempt import (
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
from baton.conformance.state.epoch import EpochState
from baton.conformance.state.runs import tokens_in_runs
from baton.v1 import worker_pb2 as pb

MAX_TICKET_BYTES = 2**20
MAX_REPLY_PIECES = 2**16


def apply_report(epoch: EpochState, report: pb.Report) -> None:
    """Checks the report and applies it, in the order of its fields."""
    self_paced = epoch.hello.abilities.self_paced
    _check_duration("step.duration_ms", report.step.duration_ms)
    sampled = [_apply_token(epoch, id, token, []) for id, token in tokens_in_runs(epoch, report)]
    chunks = _apply_batch(epoch, report.batch) if report.HasField("batch") else []
    sampled += _apply_last_step(epoch, report, chunks)
    _apply_logprobs(sampled, report)
    for relayed in report.relayed:
        _apply_reply(epoch.find(relayed.attempt, "a reply"), relayed)
    for update in report.updates:
        _apply_update(epoch, update)
    if report.HasField("own"):
        if not self_paced:
            raise Violation("It reported `own` requests, which needs `abilities.self_paced`.")
        epoch.own.apply(report.own)
    _apply_cache(epoch, report)
    for attempt in sampled:
        if attempt.completed_by and not (attempt.ended or self_paced):
            raise Violation(
                f"It sampled {attempt.completed_by} for {attempt}, and did not report FINISHED. "
                "Put that update in the same report as the token."
            )


def _check_duration(field: str, duration_ms: float) -> None:
    if not (math.isfinite(duration_ms) and duration_ms >= 0):
        raise Violation(f"It reported a {field} of {duration_ms}. A time is finite, and 0 or more.")


def _apply_cache(epoch: EpochState, report: pb.Report) -> None:
    for done in report.copies:
        _check_duration("duration_ms", done.duration_ms)
        epoch.copies.apply(done)
    if report.HasField("cache"):
        if not epoch.hello.abilities.self_paced:
            raise Violation(
                "It reported CacheNews, which needs `abilities.self_paced`. Leave `cache` unset: "
                "the scheduler knows a stepped worker's cache from its own orders."
            )
        epoch.server_cache.apply(report.cache)


def _apply_batch(epoch: EpochState, done: pb.BatchDone) -> list[pb.Chunk]:
    if not epoch.batches:
        raise Violation(
            "It reported a BatchDone while no Batch was outstanding. Report each Batch once, and "
            "leave `batch` unset in other reports."
        )
    chunks = list(epoch.batches.popleft().chunks)
    if not len(chunks) == len(done.computed) == len(done.fresh):
        raise Violation(
            f"The oldest Batch has {len(chunks)} chunks, and its BatchDone has "
            f"{len(done.computed)} computed and {len(done.fresh)} fresh. Give one of each for "
            "every chunk, skipped or not."
        )
    for chunk, fresh in zip(chunks, done.fresh, strict=True):
        if fresh > chunk.end - chunk.start:
            raise Violation(
                f"It reported {fresh} fresh tokens for the chunk {chunk.start}:{chunk.end} of the "
                "oldest Batch. Run batches in order, and compute nothing outside a chunk."
            )
    epoch.batches_done.append(done)
    return chunks


def _apply_last_step(epoch: EpochState, report: pb.Report, chunks: list[pb.Chunk]) -> list[Attempt]:
    if len(report.attempts) != len(report.token_ids):
        counts = f"{len(report.attempts)} attempts and {len(report.token_ids)} token_ids"
        raise Violation(f"A report has {counts}. Give one attempt for each token.")
    if len(set(report.attempts)) < len(report.attempts) and not epoch.hello.abilities.self_paced:
        raise Violation(
            "A report has two tokens for one attempt. Send one report after each step, or put "
            "the earlier steps in `runs`."
        )
    tokens = zip(report.attempts, report.token_ids, strict=True)
    return [_apply_token(epoch, id, token, chunks) for id, token in tokens]


def _apply_token(epoch: EpochState, id: int, token: int, chunks: list[pb.Chunk]) -> Attempt:
    attempt, vocab_size = epoch.find(id, "a token"), epoch.hello.model.vocab_size
    if not 0 <= token < vocab_size:
        raise Violation(
            f"It sampled the token {token}, and its vocab_size is {vocab_size}. Token ids run "
            "from 0 to one below that."
        )
    _check_output_allowed(attempt, relayed=False)
    if not epoch.hello.abilities.self_paced:
        _check_granted(attempt, chunks)
    attempt.output.append(token)
    attempt.has_kv = True
    return attempt


def _check_output_allowed(attempt: Attempt, relayed: bool) -> None:
    if relayed != attempt.place.HasField("passthrough"):
        raise Violation(
            f"It gave {attempt} the wrong kind of output. One with a Passthrough gets `relayed`, "
            "and any other gets tokens."
        )
    if attempt.place.hand_off:
        raise Violation(
            f"It gave output for {attempt}, placed with `hand_off`. Compute only its KV."
        )
    if attempt.awaits in (PULLED, SWAPPED_IN):
        name = KIND_NAMES[attempt.awaits]
        raise Violation(
            f"It gave output for {attempt} before {name}. Updates are read after tokens, so send "
            f"{name} in an earlier report."
        )
    if attempt.state == PULL_FAILED:
        raise Violation(f"It gave output for {attempt} after PULL_FAILED. Hold it until released.")
    if attempt.completed_by:
        raise Violation(
            f"It went on with {attempt} after {attempt.completed_by}. End it there, with FINISHED."
        )


def _check_granted(attempt: Attempt, chunks: list[pb.Chunk]) -> None:
    if not attempt.has_kv:
        if not any(c.attempt == attempt.id and c.end == attempt.length for c in chunks):
            raise Violation(
                f"It sampled a first token for {attempt} in a report with no BatchDone for its "
                "last chunk, or in a run. Run batches oldest first, and report each with the "
                "tokens it gave, in `token_ids`."
            )
    elif attempt.length > attempt.grant and attempt.revoked_by:
        raise Violation(
            f"It went on with {attempt} after {attempt.revoked_by}, which revokes the grant. The "
            "sequence stands still until its next one."
        )
    elif attempt.length > attempt.grant:
        raise Violation(
            f"It stepped {attempt} to {attempt.length} tokens of KV, past its grant of "
            f"{attempt.grant}. Step a sequence only while it holds fewer than its position."
        )


def _apply_logprobs(sampled: list[Attempt], report: pb.Report) -> None:
    owed = [attempt for attempt in sampled if attempt.place.sampling.HasField("logprobs")]
    if len(owed) != len(report.logprobs):
        raise Violation(
            f"A report has {len(report.logprobs)} logprobs, and {len(owed)} of its tokens ask for "
            "them. Give one for each token whose sequence sets `sampling.logprobs`, even to 0."
        )
    for attempt, logprobs in zip(owed, report.logprobs, strict=True):
        attempt.logprobs.append(logprobs)


def _apply_reply(attempt: Attempt, relayed: pb.Relayed) -> None:
    _check_output_allowed(attempt, relayed=True)
    status = relayed.reply.status
    if not attempt.reply and not 100 <= status <= 599:
        raise Violation(f"The first piece of a reply has the status {status}. Give the server's.")
    if attempt.reply and (status or relayed.reply.content_type):
        raise Violation(
            "A later piece of a reply has a status or a type. Only the first has those."
        )
    if len(attempt.reply) >= MAX_REPLY_PIECES:
        raise Violation(f"The reply to {attempt} has {MAX_REPLY_PIECES:,} pieces, and no end.")
    attempt.reply.append(relayed.reply)


def _apply_update(epoch: EpochState, update: pb.Update) -> None:
    if (name := KIND_NAMES.get(update.kind)) is None:
        raise Violation(f"It reported an Update of kind {update.kind}, which is not valid.")
    attempt = epoch.find(update.attempt, name)
    _check_duration("duration_ms", update.duration_ms)
    if len(update.ticket) > MAX_TICKET_BYTES:
        raise Violation(f"A ticket has {len(update.ticket):,} bytes, and the limit is 1 MiB.")
    if update.kind == FINISHED:
        _check_finished(attempt)
    elif update.kind not in (RELEASED, FAILED):
        if attempt.awaits != (PULLED if update.kind == PULL_FAILED else update.kind):
            raise Violation(f"It reported {name} for {attempt}, and no order had asked for that.")
        attempt.awaits = None
    attempt.updates.append(update)
    attempt.has_kv |= update.kind == PULLED
    if update.kind in (PAUSED, SWAPPED_OUT):
        attempt.grant = 0


def _check_finished(attempt: Attempt) -> None:
    if attempt.place.HasField("passthrough"):
        if not attempt.reply:
            raise Violation(f"It reported FINISHED for {attempt} before any of the server's reply.")
    elif not attempt.completed_by:
        raise Violation(
            f"It reported FINISHED for {attempt} after {len(attempt.answer)} of "
            f"{attempt.place.sampling.max_tokens} tokens, with no stop token. Count `max_tokens` "
            "from `prompt_tokens`, stop only on `stop_token_ids`, and report the last token too, "
            "after all that were held back."
        )
