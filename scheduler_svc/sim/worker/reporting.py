"""Enters each modelled step's result in the sequences, and reports it when that is due."""

from collections.abc import Callable

from baton.decode_runs import ReportBatcher
from scheduler_svc.core.messages import BatchDone, Report, Step, UpdateKind
from scheduler_svc.sim.client import next_token
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.worker.epoch import Epoch
from scheduler_svc.sim.worker.memory import ModelledSequence
from scheduler_svc.sim.worker.step import ModelledStep


class Reporter:
    """With no batcher, each step has a report of its own, which lists its tokens."""

    def __init__(
        self,
        epoch: Epoch,
        batcher: ReportBatcher | None,
        clock: Clock,
        send: Callable[[Report], None],
    ) -> None:
        self._epoch = epoch
        self._batcher = batcher
        self._clock = clock
        self._send = send
        self._sample: Step | None = None  # of the last step, if it is unreported

    def send_updates(self) -> None:
        if self._epoch.updates or self._epoch.cache_copies.done:
            self._flush()

    def before_step(self, step: ModelledStep | None) -> None:
        """Tokens wait only for a step that decodes."""
        if self._batcher and self._batcher.steps and (step is None or step.has_batch):
            self._flush()

    def after_step(self) -> None:
        epoch, batcher = self._epoch, self._batcher
        epoch.release_writes()
        step = epoch.steps.popleft()
        decoded = [sequence for sequence in step.decodes if sequence.live]
        listed = _write_chunks(epoch, step)
        self._sample = Step(step.shape, step.duration_ms) if decoded or step.chunks else None
        batch = _batch_done(epoch, step) if step.has_batch else None
        if batcher is None:
            listed = decoded + listed
        elif decoded:
            batcher.add([sequence.id for sequence in decoded], _sample(epoch, decoded))
        token_ids = _sample(epoch, listed)
        epoch.apply_deferred()
        due = batcher and decoded and batcher.is_due(self._clock.now_s)
        if due or listed or epoch.updates or batch is not None:
            self._flush(batch, tuple(sequence.id for sequence in listed), tuple(token_ids))

    def _flush(
        self,
        batch: BatchDone | None = None,
        attempts: tuple[int, ...] = (),
        token_ids: tuple[int, ...] = (),
    ) -> None:
        """Sends them, with all that was held back."""
        runs = self._batcher.take(self._clock.now_s) if self._batcher else []
        epoch, copies = self._epoch, self._epoch.cache_copies.done
        self._send(
            Report(self._sample, batch, attempts, token_ids, epoch.updates, (), runs, copies=copies)
        )
        self._sample, epoch.updates, epoch.cache_copies.done = None, [], []


def _write_chunks(epoch: Epoch, step: ModelledStep) -> list[ModelledSequence]:
    """Returns the sequences whose prompts are now complete."""
    for sequence, span in step.chunks.items():
        epoch.memory.write(sequence, span.start, span.stop)
        sequence.prefilled = span.stop == sequence.length
    return [sequence for sequence in step.chunks if sequence.prefilled]


def _sample(epoch: Epoch, sequences: list[ModelledSequence]) -> list[int]:
    """Gives each its next token. This loop runs once for every token."""
    token_ids = []
    for sequence in sequences:
        sequence.computed = length = sequence.length
        sequence.length = length = length + 1
        sequence.last_token = token_id = next_token(sequence.last_token, sequence.seed)
        token_ids.append(token_id)
        if length >= sequence.end:
            epoch.end(sequence, UpdateKind.FINISHED)
    return token_ids


def _batch_done(epoch: Epoch, step: ModelledStep) -> BatchDone:
    computed, fresh = [], []
    for chunk in epoch.batches.popleft():
        if sequence := epoch.sequences.get(chunk.attempt):
            epoch.memory.refresh(sequence)
        computed.append(sequence.computed if sequence else 0)
        fresh.append(len(step.chunks.get(sequence, ())) if sequence else 0)
    return BatchDone(computed, fresh)
