"""Cuts the prompts placed on a worker into batches of chunks."""

from scheduler_svc.core.books import Books
from scheduler_svc.core.hurry import in_a_hurry, make_way
from scheduler_svc.core.messages import Batch, Chunk
from scheduler_svc.core.pace import (
    LEAST_CHUNK_TOKENS,
    Pace,
    chunk_room,
    exact_pace_of,
)
from scheduler_svc.core.worker import Attempt, PendingBatch, Worker


def order_batches(books: Books, worker: Worker) -> None:
    while worker.prefilling and worker.takes_batch:
        prompts = sorted(worker.prefilling, key=lambda attempt: attempt.request.rank())
        pace = exact_pace_of(worker, books.now_s, books.settings)
        for attempt in prompts:
            if attempt.request.unfilled_tokens and in_a_hurry(books, worker, pace, attempt.request):
                make_way(books, attempt)
                break
        draft = _Draft(books, worker, exact_pace_of(worker, books.now_s, books.settings))
        for attempt in prompts:
            if not draft.offer(attempt):
                break
        if not draft.chunks:
            return
        _order(books, worker, draft)
        if books.queue or books.restarts or books.lane.members:
            books.changed = True  # let the queue top the worker up before the next batch is cut
            return


class _Draft:
    """A batch in the making."""

    def __init__(self, books: Books, worker: Worker, pace: Pace) -> None:
        self.chunks: list[tuple[Attempt, Chunk]] = []
        self.shape = pace.shape
        self._worker = worker
        self._pace = pace
        self._books = books
        self._prompt_tokens = max(
            1, int(books.settings.max_prompt_share * worker.spec.batch_tokens)
        )
        self._partials_left = books.settings.max_partial_prompts
        self._encoder_left = worker.spec.encoder_tokens
        self._first_blocks: set[int] = set()

    def offer(self, attempt: Attempt) -> bool:
        """Adds what fits of one prompt. False means that the batch's budget is spent."""
        worker, length = self._worker, attempt.request.length
        if attempt.missed or attempt.ordered == length:
            return True
        block_tokens = worker.spec.block_tokens
        start = max(attempt.ordered, worker.kv.cached(attempt.hashes) * block_tokens)
        first_block = attempt.hashes[start // block_tokens :][:1]
        if not self._first_blocks.isdisjoint(first_block):
            return True  # another chunk is computing its prefix, which the next batch can reuse

        end = self._reach(attempt, start)
        if end is None:
            return attempt.request.promoted  # a more urgent one may be allowed a longer step
        end, encode = self._stop_at_encoder(attempt, start, end)
        partial = end < length or attempt.ordered > 0
        if end == start or (partial and not self._partials_left):
            return True

        self._partials_left -= partial
        self._encoder_left -= sum(len(attempt.request.encoder_spans[index]) for index in encode)
        self._first_blocks.update(first_block)
        self.shape = self.shape.with_chunk(start, end)
        self.chunks.append((attempt, Chunk(attempt.id, start, end, encode)))
        return self.shape.chunk_tokens < worker.spec.batch_tokens and self._encoder_left >= 0

    def _reach(self, attempt: Attempt, start: int) -> int | None:
        """Where its chunk could end, or None if there is no room for one."""
        worker, request = self._worker, attempt.request
        wanted = request.length - start
        left = worker.spec.batch_tokens - self.shape.chunk_tokens
        if not worker.spec.can_chunk:
            return request.length if wanted <= left or not self.chunks else None
        hurry = in_a_hurry(self._books, worker, self._pace, request)
        room = chunk_room(worker, self._pace, self.shape, request, start, hurry)
        if room < min(wanted, left, LEAST_CHUNK_TOKENS):
            return None
        return start + min(wanted, room, self._prompt_tokens)

    def _stop_at_encoder(self, attempt: Attempt, start: int, end: int) -> tuple[int, list[int]]:
        """Shortens a chunk to end before the first span for which the budget has no room."""
        can_chunk = self._worker.spec.can_chunk
        spans, left = attempt.request.encoder_spans, self._encoder_left
        encode: list[int] = []
        for index in range(attempt.encoded, len(spans)):
            span = spans[index]
            if span.start >= end:
                break
            if span.stop <= start:
                continue
            left -= len(span)
            if left < 0 and can_chunk:
                return max(start, span.start), encode
            if left < 0 and self.chunks:
                return start, []
            encode.append(index)
        return end, encode


def _order(books: Books, worker: Worker, draft: _Draft) -> None:
    block_tokens = worker.spec.block_tokens
    for attempt, chunk in draft.chunks:
        request = attempt.request
        attempt.ordered = chunk.end
        attempt.chunks_in_flight += 1
        books.just_run.add(attempt)
        if chunk.encode:
            attempt.encoded = chunk.encode[-1] + 1
        worker.kv.mark_written(
            attempt.hashes[chunk.start // block_tokens : chunk.end // block_tokens]
        )
        request.flow.served += (chunk.end - chunk.start) * request.flow.token_cost
        books.time_wait(request)
        books.lane.prefilled(request, worker.timing.prefill_ms(chunk.start, chunk.end) / 1e3)
    predicted_ms = worker.timing.step_ms(draft.shape)
    worker.batches.append(PendingBatch(draft.chunks, predicted_ms))
    worker.free_at_s = max(worker.free_at_s, books.now_s) + predicted_ms / 1e3
    worker.steps_ahead += 1
    worker.pace_changed = True
    books.order(worker, Batch([chunk for _, chunk in draft.chunks]))
