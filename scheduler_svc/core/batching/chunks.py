"""Cuts the prompts placed on a worker into one batch of chunks."""

from scheduler_svc.core import tuning
from scheduler_svc.core.batching import decode_skipping
from scheduler_svc.core.state.entities import Attempt, Worker
from scheduler_svc.core.state.plan import Chunk
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import ClusterView, exact_slack


def next_batch(state: SchedulerState, worker: Worker) -> "BatchBuilder":
    """It has no chunks if none can run now."""
    prompts = sorted(worker.prefilling, key=lambda attempt: attempt.request.rank())
    decode_skipping.for_prompts(state, worker, prompts)
    batch = BatchBuilder(state, worker)
    for attempt in prompts:
        if not batch.offer(attempt):
            break
    return batch


class BatchBuilder:
    def __init__(self, view: ClusterView, worker: Worker) -> None:
        self.chunks: list[tuple[Attempt, Chunk]] = []
        self._slack = exact_slack(worker, view.now_s)
        self.shape = self._slack.shape
        self._worker = worker
        self._now_s = view.now_s
        self._partials_left = view.settings.max_partial_prompts
        self._encoder_left = worker.spec.encoder_tokens
        self._first_blocks: set[int] = set()

    def offer(self, attempt: Attempt) -> bool:
        """Adds what fits of one prompt. False means that the batch's budget is spent."""
        worker, length = self._worker, attempt.request.length
        if attempt.missed or attempt.seeking or attempt.ordered == length:
            return True
        block_tokens = worker.spec.block_tokens
        start = max(attempt.ordered, worker.kv.cached(attempt.hashes) * block_tokens)
        first_block = attempt.hashes[start // block_tokens :][:1]
        if not self._first_blocks.isdisjoint(first_block):
            return True  # another chunk is computing its prefix, which the next batch can reuse

        end = self._chunk_end(attempt, start)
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

    def _chunk_end(self, attempt: Attempt, start: int) -> int | None:
        """Where its chunk could end, or None if there is no room for one."""
        worker, request = self._worker, attempt.request
        wanted = request.length - start
        left = worker.spec.batch_tokens - self.shape.chunk_tokens
        if not worker.spec.can_chunk:
            return request.length if wanted <= left or not self.chunks else None
        burst = decode_skipping.needs_burst(worker, self._slack, request, self._now_s)
        room = self._slack.chunk_tokens(self.shape, start, request.urgency, request.promoted, burst)
        if room < min(wanted, left, tuning.LEAST_CHUNK_TOKENS):
            return None
        return start + min(wanted, room, worker.longest_chunk_tokens)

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
