"""A modelled worker. It obeys the protocol, takes a profile's time, and checks every order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from baton.costs import StepShape
from baton.profile import Profile
from baton.workload.rows import StepMark
from scheduler_svc.core.messages import BatchDone, Report, Step, Update, UpdateKind, WorkerSpec
from scheduler_svc.core.state.plan import (
    Batch,
    Chunk,
    Grants,
    Order,
    Pause,
    Place,
    Prefetch,
    Pull,
    Release,
    SwapIn,
    SwapOut,
)
from scheduler_svc.sim.client import Client, next_token
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.pool import BlockPool
from scheduler_svc.sim.violation import Violation, require


@dataclass(slots=True, eq=False)
class _Sequence:
    id: int
    client: Client
    seed: int
    hashes: Sequence[int]
    length: int
    end: int
    last_token: int
    computed: int = 0
    grant: int = 0
    blocks: int = 0
    host_blocks: int = 0
    filled: bool = False
    encoded: set[int] = field(default_factory=set)


@dataclass(slots=True)
class _Work:
    """One step, from its start to its end."""

    decodes: list[_Sequence]
    shape: StepShape
    chunks: list[tuple[_Sequence | None, int, int]] | None  # with the range really computed


class SimulatedWorker:
    """It pulls KV during its steps. It swaps between them, which is slower than Baton's own."""

    def __init__(self, spec: WorkerSpec, profile: Profile, clock: Clock) -> None:
        self.spec = spec
        self.pool = BlockPool(spec.kv_blocks)
        self.marks: list[StepMark] = []
        self.send: Callable[[Report], None] | None = None  # None while it is not attached
        self.on_poison: Callable[[], None] = lambda: None
        self.transfer_result: Callable[[], str] = lambda: "ok"  # or "fail", or "hang"
        self.frozen = False
        self.link_free_s = {"in": 0.0, "out": 0.0}
        self._clock = clock
        self._costs = profile.costs
        self._token_s = profile.kv_bytes_per_token / (profile.link_gb_s * 1e9)
        self._round_trip_s = 2 * profile.message_ms / 1e3
        self._sequences: dict[int, _Sequence] = {}
        self._batches: deque[list[Chunk]] = deque()
        self._inbox: list[Callable[[], None]] = []
        self._updates: list[Update] = []
        self._swap_s = 0.0
        self._host_used = 0
        self._busy = False
        self._epoch = 0

    def receive(self, orders: Sequence[Order]) -> None:
        self._inbox += [partial(self._apply_order, order) for order in orders]
        self.wake()

    def detach(self) -> None:
        """The stream is lost. It drops its sequences and keeps its cache."""
        for sequence in list(self._sequences.values()):
            self._forget(sequence)
        self.send = None
        self._batches.clear()
        self._inbox.clear()
        self._updates.clear()
        self._busy = False
        self._epoch += 1

    def lose_memory(self) -> None:
        self.pool.evict(len(self.pool.cache))

    def wake(self) -> None:
        """Applies what has arrived and starts a step, unless one is running."""
        if self._busy or self.frozen or self.send is None:
            return
        inbox, self._inbox = self._inbox, []
        for apply in inbox:
            apply()
        if self._swap_s:
            self._occupy(self._swap_s, self._run)
            self._swap_s = 0.0
        else:
            self._run()

    def _occupy(self, duration_s: float, then: Callable[[], None]) -> None:
        epoch, self._busy = self._epoch, True

        def done() -> None:
            if epoch == self._epoch:
                self._busy = False
                then()

        self._clock.at(self._clock.now_s + duration_s, done, work=True)

    def _report(self, report: Report) -> None:
        assert self.send
        self.send(report._replace(updates=self._updates))
        self._updates = []

    # Orders

    def _apply_order(self, order: Order) -> None:
        match order:
            case Place():
                self._place(order)
            case Batch(chunks):
                self._check_batch(chunks)
                self._batches.append(list(chunks))
            case Grants(attempts, positions):
                for attempt, position in zip(attempts, positions, strict=True):
                    if sequence := self._sequences.get(attempt):
                        require(not sequence.host_blocks, "a swapped-out sequence got a grant")
                        sequence.grant = position
                        self._allocate(sequence, position)
            case Prefetch():
                self._prefetch(order)
            case Pull() | Pause() | SwapOut() | SwapIn() | Release():
                if sequence := self._sequences.get(order.attempt):
                    self._apply_to_sequence(sequence, order)
            case _:
                raise Violation(f"a worker with no requests of its own was ordered {order}")

    def _apply_to_sequence(self, sequence: _Sequence, order: Order) -> None:
        match order:
            case Pull():
                self._pull(sequence, order)
            case Pause():
                require(self.spec.can_pause, "a worker that cannot pause was told to")
                self._stop(sequence)
                self._updates.append(Update(sequence.id, UpdateKind.PAUSED))
            case SwapOut():
                self._stop(sequence)
                sequence.host_blocks = self._blocks_for(sequence.computed)
                self._host_used += sequence.host_blocks
                require(self._host_used <= self.spec.host_blocks, "ordered past its host memory")
                self._free(sequence)
                self._swap(sequence, UpdateKind.SWAPPED_OUT)
            case SwapIn():
                require(sequence.host_blocks, "a sequence that is not swapped out was swapped in")
                self._host_used -= sequence.host_blocks
                sequence.host_blocks = 0
                self._allocate(sequence, sequence.computed)
                self.pool.write(sequence.hashes)
                self._swap(sequence, UpdateKind.SWAPPED_IN)
            case Release():
                self._forget(sequence)
                self._updates.append(Update(sequence.id, UpdateKind.RELEASED))

    def _place(self, order: Place) -> None:
        request, written = order.request, order.output_tokens
        client: Client = request.payload
        require(order.attempt not in self._sequences, "an attempt was placed twice")
        sequence = self._sequences[order.attempt] = _Sequence(
            order.attempt,
            client,
            client.seed(self.spec.weights),
            order.block_hashes,
            length=request.prompt_tokens + written,
            end=min(request.limit, request.prompt_tokens + client.answer_tokens),
            last_token=request.output[written - 1] if written else 0,
        )
        self._allocate(sequence, sequence.length)

    def _check_batch(self, chunks: Sequence[Chunk]) -> None:
        spec = self.spec
        require(len(self._batches) < spec.batches_in_flight, "too many batches are in flight")
        if not spec.can_chunk and len(chunks) == 1:
            return
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        require(tokens <= spec.batch_tokens, f"a batch has {tokens} of {spec.batch_tokens} tokens")
        encoded = sum(
            len(self._sequences[chunk.attempt].client.encoder_spans[index])
            for chunk in chunks
            for index in chunk.encode
            if chunk.attempt in self._sequences
        )
        require(encoded <= spec.encoder_tokens, "a batch is past the encoder budget")

    def _stop(self, sequence: _Sequence) -> None:
        sequence.grant = 0
        for batch in self._batches:
            batch[:] = [c._replace(end=0) if c.attempt == sequence.id else c for c in batch]

    def _swap(self, sequence: _Sequence, kind: UpdateKind) -> None:
        duration_s = sequence.computed * self._token_s
        self._swap_s += duration_s
        self._updates.append(Update(sequence.id, kind, duration_s * 1e3, sequence.computed))

    def _pull(self, sequence: _Sequence, order: Pull) -> None:
        source: SimulatedWorker = order.source.payload.worker
        require(source.spec.weights == self.spec.weights, "KV was ordered across weights")
        tokens = order.end - self._filled_to(sequence)
        start_s, end_s = self._reserve_link(source, tokens)
        result = self.transfer_result()

        def land(held: bool) -> None:
            if self._sequences.get(sequence.id) is not sequence:
                return
            if held and result == "ok":
                sequence.computed, sequence.filled = order.end, True
                self.pool.write(sequence.hashes)
                update = Update(sequence.id, UpdateKind.PULLED, (end_s - start_s) * 1e3, tokens)
            else:
                update = Update(sequence.id, UpdateKind.PULL_FAILED, error="the source refused")
            self._updates.append(update)

        def copied() -> None:
            self._inbox.append(partial(land, source._holds(order, sequence.client)))
            self.wake()

        if result != "hang":
            self._clock.at(end_s + self._round_trip_s, copied, work=True)

    def _prefetch(self, order: Prefetch) -> None:
        """The blocks count as cached at once. A later pull still waits for them, on the link."""
        require(self.spec.can_prefetch, "a worker that cannot prefetch was told to")
        source: SimulatedWorker = order.source.payload.worker
        sequence = source._sequences.get(order.source_attempt)
        if sequence is None or self.transfer_result() != "ok":
            return
        blocks = range(order.first_block, order.first_block + len(order.block_hashes))
        require(sequence.hashes[blocks.start : blocks.stop] == order.block_hashes, "wrong hashes")
        require(sequence.computed >= blocks.stop * self.spec.block_tokens, "a prefetch is early")
        self._reserve_link(source, self.pool.prefetch(order.block_hashes) * self.spec.block_tokens)

    def _reserve_link(self, source: SimulatedWorker, tokens: int) -> tuple[float, float]:
        start_s = max(self._clock.now_s, self.link_free_s["in"], source.link_free_s["out"])
        end_s = start_s + tokens * self._token_s
        self.link_free_s["in"] = source.link_free_s["out"] = end_s
        return start_s, end_s

    def _holds(self, order: Pull, client: Client) -> bool:
        sequence = self._sequences.get(order.source_attempt)
        if sequence is None or sequence.host_blocks:
            return False
        require(sequence.client is client, "a request pulled another's KV")
        require(sequence.computed >= order.end, "a pull asks for more than its source has")
        return True

    # Blocks

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.spec.block_tokens)

    def _allocate(self, sequence: _Sequence, tokens: int) -> None:
        more = self._blocks_for(tokens) - sequence.blocks
        if more > 0:
            hashes = () if sequence.blocks else sequence.hashes
            self.pool.allocate(hashes, more - len(hashes))
            sequence.blocks += more

    def _free(self, sequence: _Sequence) -> None:
        if sequence.blocks:
            self.pool.free(sequence.hashes, sequence.blocks - len(sequence.hashes))
            sequence.blocks = 0

    def _forget(self, sequence: _Sequence) -> None:
        self._free(sequence)
        self._host_used -= sequence.host_blocks
        del self._sequences[sequence.id]

    def _filled_to(self, sequence: _Sequence) -> int:
        block_tokens = self.spec.block_tokens
        written = self.pool.written_from(sequence.hashes, sequence.computed // block_tokens)
        return max(sequence.computed, written * block_tokens)

    # Steps

    def _run(self) -> None:
        if self._updates:
            self._report(Report())
        decodes = [s for s in self._sequences.values() if s.computed < s.grant and s.filled]
        if not decodes and not self._batches:
            if self._inbox:
                self.wake()
            return
        work = _Work(decodes, StepShape(len(decodes), sum([s.length for s in decodes])), None)
        if self._batches:
            work.chunks = [self._trim(work, chunk) for chunk in self._batches.popleft()]
        running = decodes + [s for s, start, end in work.chunks or () if s and start < end]
        require(len(running) <= self.spec.max_sequences, "ordered past its sequence slots")
        if any(sequence.client.poison for sequence in running[len(decodes) :]):
            self.on_poison()
            return
        step_ms = self._costs.step_ms(work.shape) if running else 0.0
        now_s, share = self._clock.now_s, self.pool.used / self.spec.kv_blocks
        if running:
            mark = StepMark(now_s, now_s + step_ms / 1e3, len(decodes), work.shape[2], share)
            self.marks.append(mark)
        self._occupy(step_ms / 1e3, partial(self._finish, work, step_ms))

    def _trim(self, work: _Work, chunk: Chunk) -> tuple[_Sequence | None, int, int]:
        sequence = self._sequences.get(chunk.attempt)
        if sequence is None:
            return (None, 0, 0)
        start = sequence.computed = self._filled_to(sequence)
        if start < chunk.start or not chunk.end:
            return (sequence, start, start)
        require(not sequence.filled, "a sequence that has its KV was given a chunk")
        require(self.spec.can_chunk or chunk.end == sequence.length, "a prompt was chunked")
        sequence.encoded.update(chunk.encode)
        for index, span in enumerate(sequence.client.encoder_spans):
            touched = span.start < chunk.end and start < min(span.stop, chunk.end)
            require(not touched or index in sequence.encoded, "a span was never encoded")
        if start < chunk.end:
            work.shape = work.shape.with_chunk(start, chunk.end)
        return (sequence, start, max(start, chunk.end))

    def _finish(self, work: _Work, step_ms: float) -> None:
        sampling, done = work.decodes, None
        if work.chunks is not None:
            block_tokens = self.spec.block_tokens
            for sequence, start, end in work.chunks:
                if sequence and start < end:
                    self.pool.write(sequence.hashes[start // block_tokens : end // block_tokens])
                    sequence.computed = end
                    if end == sequence.length:
                        sequence.filled = True
                        sampling.append(sequence)
            done = BatchDone(
                [end for _, _, end in work.chunks], [end - start for _, start, end in work.chunks]
            )
        for sequence in sampling:
            sequence.computed = sequence.length
            sequence.length += 1
            sequence.last_token = next_token(sequence.last_token, sequence.seed)
            if sequence.length >= sequence.end:
                self._forget(sequence)
                self._updates.append(Update(sequence.id, UpdateKind.FINISHED))
        step = Step(work.shape, step_ms) if step_ms else None
        self._report(Report(step, done, [s.id for s in sampling], [s.last_token for s in sampling]))
        self.wake()
