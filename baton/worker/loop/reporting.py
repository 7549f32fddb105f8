"""Enters each step's result in the sequences, and reports it when that is due."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from baton.decode_runs import ReportBatcher
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker.connection import Send
from baton.worker.engine import Output, Work, shape_of
from baton.worker.loop.epoch import Epoch
from baton.worker.loop.step import Step


class Reporter:
    """Each step has a report of its own, until a scheduler says that it reads runs."""

    def __init__(self, epoch: Epoch, send: Send) -> None:
        self._epoch = epoch
        self._send = send
        self._batcher: ReportBatcher | None = None
        self._sample: common_pb2.StepSample | None = None  # of the last step, if it is unreported
        self._logprobs: defaultdict[int, deque[common_pb2.Logprobs]] = defaultdict(deque)

    def hold_decodes(self, interval_s: float, most_steps: int) -> None:
        self._batcher = ReportBatcher(interval_s, most_steps)

    def send_updates(self) -> None:
        if updates := self._epoch.take_updates():
            self._flush(pb.Report(updates=updates))

    def before_step(self, step: Step | None) -> None:
        """Tokens wait only for a step that decodes. Its chunks could make it long."""
        if self._batcher and self._batcher.steps and (step is None or step.batch is not None):
            self._flush(pb.Report())

    def after_step(self, step: Step, done: list[Work], output: Output) -> None:
        """`step` is the oldest under way. `done` is its work, less any that failed."""
        epoch, batcher = self._epoch, self._batcher
        epoch.barrier.open()
        if output.late:
            _note_late(epoch, output.late)
        if step.dropped or [item for item in done if not item.sequence.live]:
            done, output = _without_dropped(step, done, output)
        self._sample = _sample_of(step, done)
        report, token_ids = pb.Report(), output.token_ids
        attempts = _enter(epoch, step, done, token_ids, report)
        if output.logprobs:
            asking = (item.sequence.attempt for item in done if _asks_for_logprobs(item))
            for attempt, entry in zip(asking, output.logprobs, strict=False):
                self._logprobs[attempt].append(entry)
        # Decodes come first in a step.
        held = len(attempts) - sum(map(step.chunks.__contains__, attempts)) if batcher else 0
        if batcher and held:
            batcher.add(attempts[:held], token_ids[:held])
        report.attempts.extend(attempts[held:])
        report.token_ids.extend(token_ids[held:])
        report.updates.extend(epoch.take_updates())
        if report.ByteSize() or (batcher and held and batcher.is_due(time.monotonic())):
            self._flush(report)

    def _flush(self, report: pb.Report) -> None:
        """Sends it, with all that was held back."""
        if self._sample:
            report.step.CopyFrom(self._sample)
            self._sample = None
        runs = self._batcher.take(time.monotonic()) if self._batcher else []
        for attempts, steps, token_ids in runs:
            report.runs.add(attempts=attempts.tobytes(), steps=steps, token_ids=token_ids.tobytes())
            self._take_logprobs(attempts, steps, report)
        self._take_logprobs(report.attempts, 1, report)
        self._logprobs.clear()
        self._send(report)

    def _take_logprobs(self, attempts: Sequence[int], steps: int, report: pb.Report) -> None:
        for attempt in attempts if self._logprobs else ():
            if entries := self._logprobs.get(attempt):
                report.logprobs.extend([entries.popleft() for _ in range(min(steps, len(entries)))])


def _sample_of(step: Step, done: list[Work]) -> common_pb2.StepSample | None:
    """The time of a step that had to be run again says nothing about what steps cost."""
    if not done or step.failed:
        return None
    shape = step.shape if len(done) == len(step.work) else shape_of(done)
    duration_ms = (step.ended_s - step.started_s) * 1000
    return common_pb2.StepSample(duration_ms=duration_ms, **shape._asdict())


def _enter(
    epoch: Epoch, step: Step, done: list[Work], token_ids: list[int], report: pb.Report
) -> list[int]:
    """Advances the sequences, and adds any batch to the report. Returns who sampled."""
    epoch.engine.written(done)
    for item in done:
        item.sequence.computed = item.end
    epoch.spans.stepped(step)
    epoch.steps.popleft()
    if step.batch is not None:
        report.batch.CopyFrom(_batch_done(epoch, step))
    sampled = [item.sequence for item in done if item.samples]
    for sequence, token_id in zip(sampled, token_ids, strict=True):
        if sequence.append(token_id):
            epoch.end(sequence, pb.UPDATE_KIND_FINISHED)
        elif sequence.has_grammar:
            epoch.engine.advance_grammar(sequence)
    epoch.apply_deferred()
    return [sequence.attempt for sequence in sampled]


def _asks_for_logprobs(item: Work) -> bool:
    return item.samples and item.sequence.place.sampling.HasField("logprobs")


def _note_late(epoch: Epoch, attempts: list[int]) -> None:
    """A step launched ahead was fed the token that is dropped."""
    for step in epoch.steps:
        step.dropped.update(filter(step.token_indexes.__contains__, attempts))


def _without_dropped(step: Step, work: list[Work], output: Output) -> tuple[list[Work], Output]:
    """Drops the tokens of late grammars, and of sequences that the step before has finished."""

    def counts(item: Work) -> bool:
        return item.sequence.live and item.sequence.attempt not in step.dropped

    token_ids = compress(output.token_ids, (counts(item) for item in work if item.samples))
    logprobs = compress(output.logprobs, map(counts, filter(_asks_for_logprobs, work)))
    kept = list(filter(counts, work))
    for attempt in step.dropped.intersection(step.chunks):
        chunk = step.chunks[attempt]  # only its last token is to be computed again
        step.chunks[attempt] = replace(chunk, end=chunk.end - 1, samples=False)
        if chunk.sequence.live:
            kept.append(step.chunks[attempt])
    return kept, Output(list(token_ids), list(logprobs))


def _batch_done(epoch: Epoch, step: Step) -> pb.BatchDone:
    done = pb.BatchDone()
    for chunk in epoch.batches.popleft():
        sequence = epoch.sequences.get(chunk.order.attempt)
        work = step.chunks.get(chunk.order.attempt)
        if sequence:
            epoch.refresh(sequence)
        done.computed.append(sequence.computed if sequence else 0)
        done.fresh.append(work.end - work.start if sequence and work else 0)
    return done
