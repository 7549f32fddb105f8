"""The sequences of one epoch, and what each order does to them."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from scheduler_svc.core.messages import Update, UpdateKind, WorkerSpec
from scheduler_svc.core.state.plan import (
    Batch,
    Chunk,
    CopyBlocks,
    DemoteBlocks,
    DropBlocks,
    Grants,
    Order,
    Pause,
    Place,
    Prefetch,
    Pull,
    Release,
    ShareBlocks,
    SwapIn,
    SwapOut,
)
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.violation import Violation, require
from scheduler_svc.sim.worker.cache import CacheCopies
from scheduler_svc.sim.worker.copies import Copier, Copy, Job, Wait, run
from scheduler_svc.sim.worker.memory import Memory, ModelledSequence
from scheduler_svc.sim.worker.step import ModelledStep

_SequenceOrder = Pull | Pause | SwapOut | SwapIn | Release


class Epoch:
    """An order for a sequence that is in a step or a swap is deferred until that has ended.

    It takes the grant at once, and keeps the sequence out of further steps.
    """

    def __init__(
        self, spec: WorkerSpec, memory: Memory, copier: Copier, clock: Clock, post: Wait
    ) -> None:
        """`post` runs a job on the worker's one thread."""
        self.spec = spec
        self.memory = memory
        self.sequences = memory.sequences
        self.batches: deque[list[Chunk]] = deque()  # until reported. A revoked chunk ends at 0.
        self.steps: deque[ModelledStep] = deque()  # under way, oldest first
        self.deferred: dict[int, deque[_SequenceOrder]] = {}
        self.pulls: dict[int, Copy] = {}
        self.swaps: dict[int, Copy] = {}
        self.updates: list[Update] = []
        self._prefetches: dict[int, Copy] = {}  # by the id of the order
        self._held_writes: list[Job] | None = None  # see WriteBarrier, in the real loop
        self._copier = copier
        self._clock = clock
        self._post = post
        self.cache_copies = CacheCopies(memory, copier, clock, self._commit)

    def apply(self, orders: Sequence[Order]) -> None:
        for order in orders:
            match order:
                case Grants():
                    self._grant(order)
                case Place():
                    self._place(order)
                case Batch(chunks):
                    self._check_batch(chunks)
                    self.batches.append(list(chunks))
                case Prefetch():
                    copy = self._prefetches[id(order)] = self._prefetch(order)
                    run(copy)
                case Pause() | SwapOut() | Release():
                    self._stop(order.attempt)
                    self._defer(order)
                case Pull() | SwapIn():
                    self._defer(order)
                case CopyBlocks() | ShareBlocks() | DropBlocks() | DemoteBlocks():
                    self.cache_copies.apply(order)
                case _:
                    raise Violation(f"a worker with no requests of its own was ordered {order}")

    def apply_deferred(self) -> None:
        for attempt in list(self.deferred):
            self._apply_deferred(attempt)

    def release_writes(self) -> None:
        held, self._held_writes = self._held_writes, None
        for write in held or ():
            write()

    def next_batch(self) -> list[Chunk] | None:
        """The oldest that is in no step under way. At most one step is."""
        launched = bool(self.steps) and self.steps[0].has_batch
        return self.batches[launched] if launched < len(self.batches) else None

    def end(self, sequence: ModelledSequence, kind: UpdateKind) -> None:
        if copy := self.pulls.pop(sequence.id, None) or self.swaps.pop(sequence.id, None):
            copy.close()
        if self._in_a_step(sequence):
            self._held_writes = self._held_writes or []
        self.memory.forget(sequence)
        self.deferred.pop(sequence.id, None)
        self.updates.append(Update(sequence.id, kind))

    def close(self) -> None:
        self.steps.clear()
        self.cache_copies.close()
        for prefetch in self._prefetches.values():
            prefetch.close()
        for sequence in list(self.sequences.values()):
            self.end(sequence, UpdateKind.RELEASED)

    def _place(self, order: Place) -> None:
        request, written = order.request, order.output_tokens
        client: Client = request.payload
        require(order.attempt not in self.sequences, "an attempt was placed twice")
        sequence = self.sequences[order.attempt] = ModelledSequence(
            order.attempt,
            client,
            client.seed(self.spec.weights),
            order.block_hashes,
            length=request.prompt_tokens + written,
            limit=request.limit,
            end=min(request.limit, request.prompt_tokens + client.answer_tokens),
            last_token=request.output[written - 1] if written else 0,
            caches_answer=order.cache_answer,
        )
        self.memory.allocate(sequence, sequence.length)

    def _grant(self, grants: Grants) -> None:
        for attempt, position in zip(grants.attempts, grants.positions, strict=True):
            if sequence := self.sequences.get(attempt):
                require(sequence.blocks, "a swapped-out sequence got a grant")
                sequence.grant = min(position, sequence.limit - 1)
                self.memory.allocate(sequence, position)

    def _check_batch(self, chunks: Sequence[Chunk]) -> None:
        spec = self.spec
        require(len(self.batches) < spec.batches_in_flight, "too many batches are in flight")
        if not spec.can_chunk and len(chunks) == 1:
            return
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        require(tokens <= spec.batch_tokens, f"a batch has {tokens} of {spec.batch_tokens} tokens")
        encoded = sum(
            len(self.sequences[chunk.attempt].client.encoder_spans[index])
            for chunk in chunks
            for index in chunk.encode
            if chunk.attempt in self.sequences
        )
        require(encoded <= spec.encoder_tokens, "a batch is past the encoder budget")

    def _in_a_step(self, sequence: ModelledSequence) -> bool:
        return any(step.has(sequence) for step in self.steps)

    def _stop(self, attempt: int) -> None:
        if sequence := self.sequences.get(attempt):
            sequence.grant = 0
            for batch in self.batches:
                batch[:] = [c._replace(end=0) if c.attempt == attempt else c for c in batch]

    def _defer(self, order: _SequenceOrder) -> None:
        if order.attempt in self.sequences:  # or it has ended, and the order crossed that report
            self.deferred.setdefault(order.attempt, deque()).append(order)
            self._apply_deferred(order.attempt)

    def _apply_deferred(self, attempt: int) -> None:
        while attempt in self.deferred and attempt not in self.swaps:
            if self._in_a_step(sequence := self.sequences[attempt]):
                return
            order = self.deferred[attempt].popleft()
            if not self.deferred[attempt]:
                del self.deferred[attempt]
            self._apply_to(sequence, order)

    def _apply_to(self, sequence: ModelledSequence, order: _SequenceOrder) -> None:
        match order:
            case Pause():
                require(self.spec.can_pause, "a worker that cannot pause was told to")
                self.updates.append(Update(sequence.id, UpdateKind.PAUSED))
            case Release():
                self.end(sequence, UpdateKind.RELEASED)
            case Pull():
                self._start(self.pulls, sequence, self._pull(sequence, order))
            case SwapOut():
                self._start(self.swaps, sequence, self._swap_out(sequence))
            case SwapIn():
                self._start(self.swaps, sequence, self._swap_in(sequence))

    # Copies

    def _start(self, copies: dict[int, Copy], sequence: ModelledSequence, copy: Copy) -> None:
        if pull := self.pulls.pop(sequence.id, None):
            pull.close()
            self.updates.append(Update(sequence.id, UpdateKind.PULL_FAILED, error="abandoned"))
        copies[sequence.id] = copy
        run(copy)

    def _commit(self, write: Job) -> None:
        """A write waits while a step that was launched with a finished sequence is under way."""
        self._post(partial(self._admit, write))

    def _admit(self, write: Job) -> None:
        if self._held_writes is None:
            write()
        else:
            self._held_writes.append(write)

    def _prefetch(self, order: Prefetch) -> Copy:
        require(self.spec.can_prefetch, "a worker that cannot prefetch was told to")
        yield from self._copier.prefetch(order, self._commit)
        del self._prefetches[id(order)]

    def _pull(self, sequence: ModelledSequence, order: Pull) -> Copy:
        started_s = self._clock.now_s
        tokens = yield from self._copier.pull(sequence, order)
        yield self._commit
        del self.pulls[sequence.id]
        if tokens is None:
            error = "the source refused"
            self.updates.append(Update(sequence.id, UpdateKind.PULL_FAILED, error=error))
            return
        self.memory.write(sequence, 0, order.end)
        sequence.next_decode, sequence.prefilled = order.end, True
        self._note_copy(sequence, UpdateKind.PULLED, started_s, tokens)

    def _swap_out(self, sequence: ModelledSequence) -> Copy:
        require(not sequence.swapped, "a sequence was swapped out twice")
        started_s, memory = self._clock.now_s, self.memory
        memory.refresh(sequence)
        sequence.swapped = True
        memory.allocate_on_host(sequence)
        yield from self._copier.to_host(sequence.computed)
        yield self._post
        memory.free(sequence)
        self._end_swap(sequence, UpdateKind.SWAPPED_OUT, started_s, sequence.computed)

    def _swap_in(self, sequence: ModelledSequence) -> Copy:
        require(sequence.swapped, "a sequence that is not swapped out was swapped in")
        started_s, memory = self._clock.now_s, self.memory
        memory.allocate(sequence, sequence.computed if sequence.prefilled else sequence.length)
        yield self._commit
        tokens = memory.missing_tokens(sequence.hashes, sequence.computed)
        yield from self._copier.from_host(tokens)
        yield self._commit
        memory.write(sequence, 0, sequence.computed)
        memory.free_on_host(sequence)
        sequence.swapped = False
        self._end_swap(sequence, UpdateKind.SWAPPED_IN, started_s, tokens)

    def _end_swap(
        self, sequence: ModelledSequence, kind: UpdateKind, started_s: float, tokens: int
    ) -> None:
        del self.swaps[sequence.id]
        self._note_copy(sequence, kind, started_s, tokens)
        self._apply_deferred(sequence.id)

    def _note_copy(
        self, sequence: ModelledSequence, kind: UpdateKind, started_s: float, tokens: int
    ) -> None:
        duration_ms = (self._clock.now_s - started_s) * 1e3
        self.updates.append(Update(sequence.id, kind, duration_ms, tokens))
