"""The sequences of one epoch, and what each order does to them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Engine, SequenceError
from baton.worker.faults import explain, require_device
from baton.worker.pulling import Pulling
from baton.worker.sequence import Sequence
from baton.worker.spans import AttemptSpans
from baton.worker.thread import ModelThread


@dataclass(slots=True)
class QueuedChunk:
    order: pb.Chunk
    revoked: bool = False


class Epoch:
    """Lives on the model's thread. Nothing in it outlasts the stream that it was made for."""

    def __init__(
        self,
        engine: Engine,
        model: pb.ModelInfo,
        spans: AttemptSpans,
        thread: ModelThread,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.engine = engine
        self.sequences: dict[int, Sequence] = {}
        self.batches: deque[list[QueuedChunk]] = deque()
        self.pulls: dict[int, Pulling] = {}
        self._updates: list[pb.Update] = []
        self._model = model
        self._spans = spans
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
                    self._with(order.pull.attempt, partial(self._pull, order.pull))
                case "pause":
                    self._with(order.pause, self._pause)
                case "swap_out":
                    self._with(order.swap_out, self._swap_out)
                case "swap_in":
                    self._with(order.swap_in, self._swap_in)
                case "release":
                    self._with(order.release, partial(self.end, kind=pb.UPDATE_KIND_RELEASED))

    def take_updates(self) -> list[pb.Update]:
        updates, self._updates = self._updates, []
        return updates

    def refresh(self, sequence: Sequence) -> None:
        """Takes note of shared KV that others have written since the last look."""
        if not (sequence.swapped or sequence.prefilled):
            sequence.computed = self.engine.held_tokens(sequence)

    def end(self, sequence: Sequence, kind: "pb.UpdateKind.ValueType", error: str = "") -> None:
        if pulling := self.pulls.pop(sequence.attempt, None):
            pulling.cancel()
        self.engine.release(sequence)
        del self.sequences[sequence.attempt]
        self._updates.append(pb.Update(attempt=sequence.attempt, kind=kind, error=error))
        self._spans.end(sequence, kind, error)

    def close(self) -> None:
        self.batches.clear()
        for sequence in list(self.sequences.values()):
            self.end(sequence, pb.UPDATE_KIND_RELEASED)

    def _with(self, attempt: int, action: Callable[[Sequence], None]) -> None:
        sequence = self.sequences.get(attempt)
        if sequence is None:
            return  # it has ended, and the order crossed the report that says so
        if error := self._try(action, sequence):
            self.end(sequence, pb.UPDATE_KIND_FAILED, error)

    def _try(self, action: Callable[[Sequence], None], sequence: Sequence) -> str | None:
        try:
            action(sequence)
        except Exception as error:
            cause = explain(error)
        else:
            return None
        require_device(self.engine)
        return cause

    def _place(self, place: pb.Place) -> None:
        if place.attempt in self.sequences:
            return
        sequence = Sequence(place, self._model.context_tokens)
        if error := self._try(self._admit, sequence):
            failed = pb.Update(attempt=place.attempt, kind=pb.UPDATE_KIND_FAILED, error=error)
            self._updates.append(failed)
        else:
            self.sequences[place.attempt] = sequence
            self._spans.start(sequence)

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

    def _revoke(self, sequence: Sequence) -> None:
        sequence.grant = 0
        for batch in self.batches:
            for chunk in batch:
                chunk.revoked |= chunk.order.attempt == sequence.attempt

    def _pause(self, sequence: Sequence) -> None:
        self._revoke(sequence)
        self._updates.append(pb.Update(attempt=sequence.attempt, kind=pb.UPDATE_KIND_PAUSED))

    def _swap_out(self, sequence: Sequence) -> None:
        self._revoke(sequence)
        self._abandon_pull(sequence, "the sequence was swapped out")
        self.refresh(sequence)
        started = time.perf_counter()
        copied = 0 if sequence.swapped else self.engine.swap_out(sequence)
        sequence.swapped = True
        self._note_copy(sequence, pb.UPDATE_KIND_SWAPPED_OUT, started, copied)

    def _swap_in(self, sequence: Sequence) -> None:
        started = time.perf_counter()
        copied = self.engine.swap_in(sequence) if sequence.swapped else 0
        sequence.swapped = False
        self._note_copy(sequence, pb.UPDATE_KIND_SWAPPED_IN, started, copied)

    def _pull(self, order: pb.Pull, sequence: Sequence) -> None:
        self._abandon_pull(sequence, "a newer pull replaced it")
        if sequence.swapped or order.end != len(sequence.token_ids) - 1:
            self._note_failed_pull(sequence, "a pull fills all but the last token, on the device")
            return
        self.refresh(sequence)
        pulling = Pulling(self.engine, self._thread, partial(self._pull_ended, sequence))
        self.pulls[sequence.attempt] = pulling
        pulling.start(sequence, order, self._loop)

    def _pull_ended(self, sequence: Sequence, copied: int, error: str | None) -> None:
        started = self.pulls.pop(sequence.attempt).started
        if error is not None:
            require_device(self.engine)
            self._note_failed_pull(sequence, error)
            return
        sequence.computed = len(sequence.token_ids) - 1
        sequence.prefilled = True
        self._note_copy(sequence, pb.UPDATE_KIND_PULLED, started, copied)

    def _abandon_pull(self, sequence: Sequence, reason: str) -> None:
        if pulling := self.pulls.pop(sequence.attempt, None):
            pulling.cancel()
            self._note_failed_pull(sequence, reason)

    def _note_failed_pull(self, sequence: Sequence, error: str) -> None:
        kind = pb.UPDATE_KIND_PULL_FAILED
        self._updates.append(pb.Update(attempt=sequence.attempt, kind=kind, error=error))

    def _note_copy(
        self, sequence: Sequence, kind: "pb.UpdateKind.ValueType", started: float, tokens: int
    ) -> None:
        ms = (time.perf_counter() - started) * 1000
        self._updates.append(
            pb.Update(attempt=sequence.attempt, kind=kind, duration_ms=ms, copied_tokens=tokens)
        )
