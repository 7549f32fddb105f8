"""The sequences of one epoch, and what each order does to them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Container
from functools import partial

from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Engine, SequenceError
from baton.worker.loop.block_copies import BlockCopies
from baton.worker.loop.copies import KvCopy, WriteBarrier
from baton.worker.loop.errors import Failure, require_device
from baton.worker.loop.spans import AttemptSpans
from baton.worker.loop.step import QueuedChunk, Step
from baton.worker.loop.thread import ModelThread
from baton.worker.sequence import Sequence

MAX_PREFETCHES = 1024  # one more is ignored, which costs only time

_Action = Callable[[Sequence], None]
_COPY_SPANS = {
    pb.UPDATE_KIND_PULLED: "worker.pull",
    pb.UPDATE_KIND_PULL_FAILED: "worker.pull",
    pb.UPDATE_KIND_SWAPPED_OUT: "worker.swap_out",
    pb.UPDATE_KIND_SWAPPED_IN: "worker.swap_in",
}


class Epoch:
    """Lives on the model's thread. Nothing in it outlasts the stream that it was made for.

    An order for a sequence that is in a step or a swap is deferred until that has ended. It takes
    the grant at once, and keeps the sequence out of further steps.
    """

    def __init__(
        self,
        engine: Engine,
        model: pb.ModelInfo,
        spans: AttemptSpans,
        thread: ModelThread,
        loop: asyncio.AbstractEventLoop,
        block_copies: BlockCopies,
    ) -> None:
        self.engine = engine
        self.spans = spans
        self.sequences: dict[int, Sequence] = {}
        self.with_grammar: dict[int, Sequence] = {}
        self.unready: set[int] = set()  # of those, as the last plan found
        self.batches: deque[list[QueuedChunk]] = deque()  # until they are reported
        self.steps: deque[Step] = deque()  # under way, oldest first
        self.deferred: dict[int, deque[_Action]] = {}
        self.pulls: dict[int, KvCopy] = {}
        self.swaps: dict[int, KvCopy] = {}
        self.barrier = WriteBarrier(thread)
        self._block_copies = block_copies
        self._prefetches: set[KvCopy] = set()
        self._updates: list[pb.Update] = []
        self._model = model
        self._thread = thread
        self._loop = loop

    def apply(self, orders: pb.Orders) -> None:
        for order in orders.orders:
            match order.WhichOneof("order"):
                case "place":
                    self._place(order.place)
                case "batch":
                    self.batches.append([QueuedChunk(chunk) for chunk in order.batch.chunks])
                case "grants":
                    self._grant(order.grants)
                case "pull":
                    self._order(order.pull.attempt, partial(self._pull, order.pull))
                case "prefetch":
                    self._prefetch(order.prefetch)
                case "pause":
                    self._stop(order.pause, self._pause)
                case "swap_out":
                    self._stop(order.swap_out, self._swap_out)
                case "swap_in":
                    self._order(order.swap_in, self._swap_in)
                case "release":
                    self._stop(order.release, partial(self.end, kind=pb.UPDATE_KIND_RELEASED))
                case "copy_blocks":
                    self._block_copies.start(order.copy_blocks, self.barrier)
                case "drop_blocks":
                    self._block_copies.drop(order.drop_blocks.block_hashes)
                case "demote_blocks":
                    self.engine.demote_blocks(list(order.demote_blocks.block_hashes))

    def apply_deferred(self) -> None:
        for attempt in list(self.deferred):
            self._apply_deferred(attempt)

    def take_updates(self) -> list[pb.Update]:
        updates, self._updates = self._updates, []
        return updates

    def next_batch(self) -> list[QueuedChunk] | None:
        """The oldest that is in no step under way."""
        launched = sum(step.batch is not None for step in self.steps)
        return self.batches[launched] if launched < len(self.batches) else None

    def blocked_attempts(self) -> Container[int]:
        """The attempts that may not decode now, whatever their grant."""
        return {*self.deferred, *self.pulls, *self.unready}

    def check_grammars(self, running: Step | None) -> None:
        """Finds who must sit out the step after `running`, and ends those whose grammar failed."""
        self.unready = set(running.dropped) if running else set()
        for attempt, sequence in list(self.with_grammar.items()):
            try:
                if attempt in self.unready or self.engine.is_grammar_ready(sequence):
                    continue
            except Exception as error:
                self.end(sequence, pb.UPDATE_KIND_FAILED, *Failure.of(error))
            self.unready.add(attempt)

    def refresh(self, sequence: Sequence) -> None:
        """Takes note of shared KV that others have written since the last look."""
        if not (sequence.swapped or sequence.prefilled):
            sequence.computed = self.engine.held_tokens(sequence)

    def end(
        self,
        sequence: Sequence,
        kind: "pb.UpdateKind.ValueType",
        error: str = "",
        invalid: bool = False,
    ) -> None:
        attempt = sequence.attempt
        if kv_copy := self.pulls.pop(attempt, None) or self.swaps.pop(attempt, None):
            kv_copy.cancel()
        if self._in_a_step(attempt):
            self.barrier.close()
        self.engine.release(sequence)
        sequence.live = False
        del self.sequences[attempt]
        self.deferred.pop(attempt, None)
        self.with_grammar.pop(attempt, None)
        self._updates.append(pb.Update(attempt=attempt, kind=kind, error=error, invalid=invalid))
        self.spans.end(attempt, kind, error)

    def close(self) -> None:
        while self.steps:
            self.steps.popleft().ended.wait()
        self.batches.clear()
        self._block_copies.close()
        for prefetch in self._prefetches:
            prefetch.cancel()
        for sequence in list(self.sequences.values()):
            self.end(sequence, pb.UPDATE_KIND_RELEASED)
        self.barrier.open()

    def _in_a_step(self, attempt: int) -> bool:
        return any(step.has(attempt) for step in self.steps)

    def _stop(self, attempt: int, action: _Action) -> None:
        if sequence := self.sequences.get(attempt):
            sequence.grant = 0
            for batch in self.batches:
                for chunk in batch:
                    chunk.revoked |= chunk.order.attempt == attempt
        self._order(attempt, action)

    def _order(self, attempt: int, action: _Action) -> None:
        if attempt in self.sequences:  # or it has ended, and the order crossed that report
            self.deferred.setdefault(attempt, deque()).append(action)
            self._apply_deferred(attempt)

    def _apply_deferred(self, attempt: int) -> None:
        while attempt in self.deferred and not (attempt in self.swaps or self._in_a_step(attempt)):
            sequence, action = self.sequences[attempt], self.deferred[attempt].popleft()
            if not self.deferred[attempt]:
                del self.deferred[attempt]
            self.spans.stopped(attempt)
            if failure := self._try(action, sequence):
                self.end(sequence, pb.UPDATE_KIND_FAILED, *failure)

    def _try(self, action: _Action, sequence: Sequence) -> Failure | None:
        try:
            action(sequence)
        except Exception as error:
            failure = Failure.of(error)
        else:
            return None
        require_device(self.engine)
        return failure

    def _place(self, place: pb.Place) -> None:
        if place.attempt in self.sequences:
            return
        sequence = Sequence(place, self._model.context_tokens)
        if failure := self._try(self._admit, sequence):
            failed = pb.Update(
                attempt=place.attempt, kind=pb.UPDATE_KIND_FAILED, **failure._asdict()
            )
            self._updates.append(failed)
        else:
            self.sequences[place.attempt] = sequence
            if sequence.has_grammar:
                self.with_grammar[place.attempt] = sequence
            self.spans.start(sequence)

    def _admit(self, sequence: Sequence) -> None:
        # On a GPU, an id past the vocabulary would take the whole device down.
        tokens, limit = sequence.token_ids, sequence.max_length - 1
        if not 1 <= len(tokens) <= limit:
            raise SequenceError(f"the sequence has {len(tokens)} tokens, and may have 1 to {limit}")
        if min(tokens) < 0 or max(tokens) >= self._model.vocab_size:
            raise SequenceError(f"token ids must be from 0 to {self._model.vocab_size - 1}")
        self.engine.place(sequence)

    def _grant(self, grants: pb.Grants) -> None:
        for attempt, position in zip(grants.attempts, grants.positions, strict=False):
            if sequence := self.sequences.get(attempt):
                sequence.grant = position

    def _pause(self, sequence: Sequence) -> None:
        self._updates.append(pb.Update(attempt=sequence.attempt, kind=pb.UPDATE_KIND_PAUSED))

    def _swap_out(self, sequence: Sequence) -> None:
        self._abandon_pull(sequence, "the sequence was swapped out")
        if sequence.swapped:
            self._note_copy(sequence, pb.UPDATE_KIND_SWAPPED_OUT)
            return
        self.refresh(sequence)
        sequence.swapped = True
        copy = partial(self.engine.swap_out, sequence)
        ended = partial(self._swap_ended, sequence, pb.UPDATE_KIND_SWAPPED_OUT)
        # It writes nothing to the device, so it need not pass the barrier.
        self.swaps[sequence.attempt] = KvCopy(copy, self._loop, self._thread.post, ended)

    def _swap_in(self, sequence: Sequence) -> None:
        if not sequence.swapped:
            self._note_copy(sequence, pb.UPDATE_KIND_SWAPPED_IN)
            return
        copy = partial(self.engine.swap_in, sequence)
        ended = partial(self._swap_ended, sequence, pb.UPDATE_KIND_SWAPPED_IN)
        self.swaps[sequence.attempt] = KvCopy(copy, self._loop, self.barrier.post, ended)

    def _swap_ended(
        self, sequence: Sequence, kind: "pb.UpdateKind.ValueType", swap: KvCopy, error: str | None
    ) -> None:
        del self.swaps[sequence.attempt]
        if error is not None:
            require_device(self.engine)
            self.end(sequence, pb.UPDATE_KIND_FAILED, error)
            return
        sequence.swapped = kind == pb.UPDATE_KIND_SWAPPED_OUT
        self._note_copy(sequence, kind, swap)
        self._apply_deferred(sequence.attempt)

    def _pull(self, order: pb.Pull, sequence: Sequence) -> None:
        self._abandon_pull(sequence, "a newer pull replaced it")
        if sequence.swapped or order.end != len(sequence.token_ids) - 1:
            error = "a pull fills all but the last token, on the device"
            self._note_copy(sequence, pb.UPDATE_KIND_PULL_FAILED, error=error)
            return
        self.refresh(sequence)
        copy = partial(self.engine.pull, sequence, order)
        ended = partial(self._pull_ended, sequence)
        self.pulls[sequence.attempt] = KvCopy(copy, self._loop, self.barrier.post, ended)

    def _pull_ended(self, sequence: Sequence, pull: KvCopy, error: str | None) -> None:
        del self.pulls[sequence.attempt]
        if error is not None:
            require_device(self.engine)
            self._note_copy(sequence, pb.UPDATE_KIND_PULL_FAILED, pull, error)
            return
        sequence.computed = len(sequence.token_ids) - 1
        sequence.prefilled = True
        self._note_copy(sequence, pb.UPDATE_KIND_PULLED, pull)

    def _abandon_pull(self, sequence: Sequence, reason: str) -> None:
        if pull := self.pulls.pop(sequence.attempt, None):
            pull.cancel()
            self._note_copy(sequence, pb.UPDATE_KIND_PULL_FAILED, pull, reason)

    def _prefetch(self, order: pb.Prefetch) -> None:
        if len(self._prefetches) < MAX_PREFETCHES:
            copy = partial(self.engine.prefetch, order)
            self._prefetches.add(KvCopy(copy, self._loop, self.barrier.post, self._prefetch_ended))

    def _prefetch_ended(self, prefetch: KvCopy, error: str | None) -> None:
        self._prefetches.remove(prefetch)
        if error is not None:
            require_device(self.engine)

    def _note_copy(
        self,
        sequence: Sequence,
        kind: "pb.UpdateKind.ValueType",
        kv_copy: KvCopy | None = None,
        error: str = "",
    ) -> None:
        update = pb.Update(attempt=sequence.attempt, kind=kind, error=error)
        if kv_copy:
            if not error:
                update.duration_ms = (time.monotonic() - kv_copy.started_s) * 1000
                update.copied_tokens = kv_copy.copied_tokens
            self.spans.copied(_COPY_SPANS[kind], kv_copy.started_s, update)
        self._updates.append(update)
