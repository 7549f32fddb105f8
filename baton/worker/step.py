"""One step, for every role: each sequence that can use its grant, and the oldest batch."""

import time

from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Output, SequenceError, Work, shape_of
from baton.worker.epoch import Epoch, QueuedChunk
from baton.worker.faults import explain, require_device


def run_step(epoch: Epoch) -> pb.Report | None:
    """Returns the step's report, or None if there was nothing to do."""
    started = time.perf_counter()
    decodes = [
        Work(sequence, sequence.computed, sequence.computed + 1, True)
        for sequence in epoch.sequences.values()
        if sequence.prefilled and sequence.computed < sequence.grant and not sequence.swapped
    ]
    batch = epoch.batches.popleft() if epoch.batches else None
    if not decodes and batch is None:
        return None
    chunks = _plan_chunks(epoch, batch or [])
    done, output = _compute(epoch, decodes + list(chunks.values()))
    shape = shape_of(done)

    report = pb.Report(token_ids=output.token_ids, logprobs=output.logprobs)
    for item in done:
        item.sequence.computed = item.end
    if batch is not None:
        report.batch.CopyFrom(_batch_done(epoch, batch, chunks))
    sampled = [item.sequence for item in done if item.samples]
    report.attempts.extend([sequence.attempt for sequence in sampled])
    for sequence, token_id in zip(sampled, output.token_ids, strict=True):
        if sequence.append(token_id):
            epoch.end(sequence, pb.UPDATE_KIND_FINISHED)
    report.updates.extend(epoch.take_updates())
    # The time of a step in which a sequence failed says nothing about what steps cost.
    if done and len(done) == len(decodes) + len(chunks):
        duration_ms = (time.perf_counter() - started) * 1000
        report.step.CopyFrom(common_pb2.StepSample(duration_ms=duration_ms, **shape._asdict()))
    return report


def _plan_chunks(epoch: Epoch, batch: list[QueuedChunk]) -> dict[int, Work]:
    """What is left to compute of each chunk, by attempt."""
    planned = {}
    for chunk in batch:
        order = chunk.order
        sequence = epoch.sequences.get(order.attempt)
        if sequence is None or chunk.revoked or sequence.swapped or order.attempt in epoch.pulls:
            continue
        if sequence.prefilled and sequence.computed < sequence.grant:
            continue  # it decodes in this step
        epoch.refresh(sequence)
        length = len(sequence.token_ids)
        end = min(order.end, length)
        if order.start <= sequence.computed < end:
            work = Work(sequence, sequence.computed, end, end == length, tuple(order.encode))
            planned[order.attempt] = work
    return planned


def _compute(epoch: Epoch, work: list[Work]) -> tuple[list[Work], Output]:
    """The work that got done, and its tokens. After an error, halving finds the one at fault."""
    if not work:
        return [], Output([])
    try:
        result = epoch.engine.step(work)
        output = result if isinstance(result, Output) else Output(result)
        token_ids = output.token_ids
        if len(token_ids) != (owed := sum([item.samples for item in work])):
            raise SequenceError(f"the engine returned {len(token_ids)} tokens, not {owed}")
    except Exception as error:
        cause = explain(error) if len(work) == 1 else None
    else:
        return work, output
    # Out here the traceback is gone, and with it the device memory that the failed step held.
    require_device(epoch.engine)
    if cause is not None:
        epoch.end(work[0].sequence, pb.UPDATE_KIND_FAILED, cause)
        return [], Output([])
    first, a = _compute(epoch, work[: len(work) // 2])
    second, b = _compute(epoch, work[len(work) // 2 :])
    return first + second, Output(a.token_ids + b.token_ids, a.logprobs + b.logprobs)


def _batch_done(epoch: Epoch, batch: list[QueuedChunk], chunks: dict[int, Work]) -> pb.BatchDone:
    done = pb.BatchDone()
    for chunk in batch:
        sequence = epoch.sequences.get(chunk.order.attempt)
        work = chunks.get(chunk.order.attempt)
        if sequence:
            epoch.refresh(sequence)
        done.computed.append(sequence.computed if sequence else 0)
        done.fresh.append(work.end - work.start if sequence and work else 0)
    return done
