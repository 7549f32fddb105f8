"""Enters a step's result in the sequences, and makes its report."""

from itertools import compress

from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Output, Work, shape_of
from baton.worker.loop.epoch import Epoch
from baton.worker.loop.step import Step


def report_step(epoch: Epoch, step: Step, done: list[Work], output: Output) -> pb.Report:
    """`step` is the oldest under way. `done` is its work, less any that failed."""
    epoch.barrier.open()
    if [item for item in done if not item.sequence.live]:
        done, output = _without_ended(done, output)
    report = pb.Report(token_ids=output.token_ids, logprobs=output.logprobs)
    # The time of a step that had to be run again says nothing about what steps cost.
    if done and not step.failed:
        shape = step.shape if len(done) == len(step.work) else shape_of(done)
        duration_ms = (step.ended_s - step.started_s) * 1000
        report.step.CopyFrom(common_pb2.StepSample(duration_ms=duration_ms, **shape._asdict()))

    epoch.engine.written(done)
    for item in done:
        item.sequence.computed = item.end
    epoch.spans.stepped(step)
    epoch.steps.popleft()
    if step.batch is not None:
        report.batch.CopyFrom(_batch_done(epoch, step))

    sampled = [item.sequence for item in done if item.samples]
    report.attempts.extend([sequence.attempt for sequence in sampled])
    for sequence, token_id in zip(sampled, output.token_ids, strict=True):
        if sequence.append(token_id):
            epoch.end(sequence, pb.UPDATE_KIND_FINISHED)
    epoch.apply_deferred()
    report.updates.extend(epoch.take_updates())
    return report


def _without_ended(work: list[Work], output: Output) -> tuple[list[Work], Output]:
    """Drops what was computed for sequences that the step before turned out to finish."""
    sampled = [item.sequence for item in work if item.samples]
    token_ids = compress(output.token_ids, (sequence.live for sequence in sampled))
    asking = (sequence for sequence in sampled if sequence.place.sampling.HasField("logprobs"))
    logprobs = compress(output.logprobs, (sequence.live for sequence in asking))
    return [item for item in work if item.sequence.live], Output(list(token_ids), list(logprobs))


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
