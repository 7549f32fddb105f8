"""What goes into a modelled step: each sequence that can use its grant, and a batch."""

from baton.costs import StepShape
from scheduler_svc.core.state.plan import Chunk
from scheduler_svc.sim.violation import require
from scheduler_svc.sim.worker.epoch import Epoch
from scheduler_svc.sim.worker.memory import ModelledSequence
from scheduler_svc.sim.worker.step import Chunks, ModelledStep


def launch_step(epoch: Epoch, running: ModelledStep | None) -> ModelledStep | None:
    """The step that follows `running`. None: there is none, or not before that has ended."""
    batch = epoch.next_batch()
    chunks = _chunks(epoch, batch, running) if batch else {}
    if chunks is None:
        if running:
            return None
        batch, chunks = None, {}  # it waits for a swap, which decodes need not do
    decodes = [s for s in epoch.sequences.values() if s.next_decode < s.grant and not s.swapped]
    if epoch.deferred:
        decodes = [sequence for sequence in decodes if sequence.id not in epoch.deferred]
    if not (decodes or chunks or (batch is not None and not running)):
        return None
    slots = epoch.spec.max_sequences
    require(len(decodes) + len(chunks) <= slots, "ordered past its sequence slots")
    step = ModelledStep(decodes, chunks, batch is not None, _advance(decodes, chunks))
    epoch.steps.append(step)
    return step


def _advance(decodes: list[ModelledSequence], chunks: Chunks) -> StepShape:
    """Moves each sequence's next decode past this step, and gives the step's shape."""
    context_tokens = len(decodes)
    for sequence in decodes:
        context_tokens += sequence.next_decode
        sequence.next_decode += 1
    shape = StepShape(len(decodes), context_tokens)
    for sequence, span in chunks.items():
        shape = shape.with_chunk(span.start, span.stop)
        if span.stop == sequence.length:
            sequence.next_decode = span.stop
    return shape


def _chunks(epoch: Epoch, batch: list[Chunk], running: ModelledStep | None) -> Chunks | None:
    """What is left to compute of each chunk. None: that cannot be told yet."""
    under_way = running.chunks if running else {}
    planned = {}
    for chunk in batch:
        sequence = epoch.sequences.get(chunk.attempt)
        if sequence is None or not chunk.end or chunk.attempt in epoch.pulls:
            continue
        launched = under_way[sequence].stop if sequence in under_way else 0
        waits = chunk.attempt in epoch.deferred or chunk.attempt in epoch.swaps
        if waits or launched == sequence.length:
            return None
        require(not sequence.swapped, "a swapped-out sequence was given a chunk")
        epoch.memory.refresh(sequence)
        start = max(sequence.computed, launched)
        if start < chunk.start and under_way:
            return None  # another prompt may be writing the prefix that it lacks
        if chunk.start <= start:
            _check(epoch, sequence, chunk, start)
            if start < chunk.end:
                planned[sequence] = range(start, chunk.end)
    return planned


def _check(epoch: Epoch, sequence: ModelledSequence, chunk: Chunk, start: int) -> None:
    require(not sequence.prefilled, "a sequence that has its KV was given a chunk")
    require(epoch.spec.can_chunk or chunk.end == sequence.length, "a prompt was chunked")
    sequence.encoded.update(chunk.encode)
    for index, span in enumerate(sequence.client.encoder_spans):
        touched = span.start < chunk.end and start < min(span.stop, chunk.end)
        require(not touched or index in sequence.encoded, "a span was never encoded")
