"""What goes into a step, for every role: each sequence that can use its grant, and a batch."""

import time

from baton.worker.engine import Work
from baton.worker.loop.epoch import Epoch
from baton.worker.loop.step import QueuedChunk, Step

_GRAMMAR_HOLD_S = 0.01


def plan_step(epoch: Epoch, running: Step | None) -> Step | None:
    """The step that follows `running`. None: there is none, or not before that has ended."""
    epoch.check_grammars(running)
    decodes = _decodes(epoch, running)
    if decodes is None:
        return None
    batch = None if _waits_for_grammars(epoch) else epoch.next_batch()
    chunks = _chunks(epoch, batch or [], running)
    if chunks is None:
        if running:
            return None
        batch, chunks = None, {}  # it waits for a swap, which decodes need not do
    if decodes or chunks or (batch is not None and not running):
        return Step(decodes, chunks, batch)
    return None


def _waits_for_grammars(epoch: Epoch) -> bool:
    """A chunk that is reported as skipped is ordered again at once, so do that only so often."""
    if not epoch.unready:
        return False
    held_since_s = time.monotonic() - _GRAMMAR_HOLD_S
    return all(
        chunk.order.attempt in epoch.unready and chunk.queued_s > held_since_s
        for batch in epoch.batches
        for chunk in batch
    )


def _decodes(epoch: Epoch, running: Step | None) -> list[Work] | None:
    """None: one of them needs its last token on the host. This loop runs once for every token."""
    awaited = running.token_indexes if running else {}
    blocked = epoch.blocked_attempts()
    decodes = []
    for attempt, sequence in epoch.sequences.items():
        if attempt in blocked:
            continue
        if attempt in awaited:
            start = len(sequence.token_ids)
            if start < sequence.grant and start + 1 < sequence.max_length:
                if sequence.penalized:
                    return None
                decodes.append(Work(sequence, start, start + 1, True, (), awaited[attempt]))
        elif sequence.prefilled and sequence.computed < sequence.grant and not sequence.swapped:
            decodes.append(Work(sequence, sequence.computed, sequence.computed + 1, True))
    return decodes


def _chunks(epoch: Epoch, batch: list[QueuedChunk], running: Step | None) -> dict[int, Work] | None:
    """What is left to compute of each chunk, by attempt. None: that cannot be told yet."""
    planned = {}
    for chunk in batch:
        order, attempt = chunk.order, chunk.order.attempt
        sequence = epoch.sequences.get(attempt)
        if sequence is None or chunk.revoked or attempt in epoch.pulls:
            continue
        if attempt in epoch.deferred or attempt in epoch.swaps:
            return None
        if running and attempt in running.token_indexes:
            return None
        if sequence.swapped or (sequence.prefilled and sequence.computed < sequence.grant):
            continue
        epoch.refresh(sequence)
        start, length = sequence.computed, len(sequence.token_ids)
        if running and attempt in running.chunks:
            start = max(start, running.chunks[attempt].end)
        if start < order.start and running and running.chunks:
            return None  # another prompt may be writing the prefix that it lacks
        end = min(order.end, length - 1 if attempt in epoch.unready else length)
        if order.start <= start < end:
            planned[attempt] = Work(sequence, start, end, end == length, tuple(order.encode))
    return planned
