"""Pulls, prefetches and swaps, which run beside the steps.

Each is a generator that stands for the real worker's coroutine: it yields what it waits for, and
closing it cancels it.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial

from baton.profile import Profile
from scheduler_svc.core.messages import WorkerSpec
from scheduler_svc.core.state.plan import Prefetch, Pull
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.violation import require
from scheduler_svc.sim.worker.links import Link, Transfer
from scheduler_svc.sim.worker.memory import Memory, ModelledSequence

Job = Callable[[], None]
Wait = Callable[[Job], object]  # calls the job when the wait is over
Copy = Generator[Wait, None, None]
Fetch = Generator[Wait, None, int | None]  # gives the tokens copied, or None if it failed


def run(copy: Copy) -> None:
    if wait := next(copy, None):
        wait(partial(run, copy))


@dataclass(slots=True)
class _Queue:
    """The copies from one attempt of one source go in turn, so that no block comes twice."""

    turns: list[list[Job]] = field(default_factory=list)  # each is empty, or resumes its copy
    closed: bool = False  # to prefetches, once one has failed or the pull has come


class Copier:
    """The bytes' part of each copy. Workers read each other's KV through their copiers."""

    def __init__(
        self,
        spec: WorkerSpec,
        memory: Memory,
        profile: Profile,
        clock: Clock,
        result: Callable[[], str],
    ) -> None:
        self._weights = spec.weights
        self._memory = memory
        self._clock = clock
        self.result = result
        self._token_s = profile.kv_bytes_per_token / (profile.link_gb_s * 1e9)
        self._round_trip_s = 2 * profile.message_ms / 1e3
        self._overhead_s = profile.overheads.transfer_ms / 1e3
        self._inbound, self._outbound = Link(), Link()
        self._queues: dict[int, _Queue] = {}

    def to_host(self, tokens: int) -> Copy:
        return self._move(tokens, self._outbound)

    def from_host(self, tokens: int) -> Copy:
        return self._move(tokens, self._inbound)

    def from_worker(self, source: Copier, tokens: int) -> Copy:
        yield partial(self.after, self._overhead_s)
        yield from self._move(tokens, source._outbound, self._inbound)

    def round_trip(self, resume: Job) -> None:
        self.after(self._round_trip_s, resume)

    def after(self, delay_s: float, resume: Job) -> None:
        self._clock.at(self._clock.now_s + delay_s, resume, work=True)

    def pull(self, sequence: ModelledSequence, order: Pull) -> Fetch:
        source = self._source_of(order)
        if original := source._memory.sequences.get(order.source_attempt):
            require(original.client is sequence.client, "a request pulled another's KV")
            require(original.computed >= order.end, "a pull asks for more than its source has")
        self._queues.setdefault(order.source_attempt, _Queue()).closed = True
        return self._in_turn(order, self._pull(sequence, order))

    def prefetch(self, order: Prefetch, commit: Wait) -> Copy:
        if original := self._source_of(order)._memory.sequences.get(order.source_attempt):
            stop = order.first_block + len(order.block_hashes)
            require(original.hashes[order.first_block : stop] == order.block_hashes, "wrong hashes")
            require(original.computed >= stop * self._memory.block_tokens, "a prefetch is early")
        queue = self._queues.setdefault(order.source_attempt, _Queue())
        if (yield from self._in_turn(order, self._prefetch(order, queue, commit))) is None:
            queue.closed = True

    def _pull(self, sequence: ModelledSequence, order: Pull) -> Fetch:
        if (result := self.result()) == "hang":
            yield lambda resume: None
        tokens = self._memory.missing_tokens(sequence.hashes, order.end)
        held = yield from self._read(order, tokens)
        return tokens if held and result == "ok" else None

    def _prefetch(self, order: Prefetch, queue: _Queue, commit: Wait) -> Fetch:
        if queue.closed or self.result() != "ok":
            return None
        memory, hashes = self._memory, order.block_hashes
        lacking = memory.pool.lacking(hashes)
        tokens = len(lacking) * memory.block_tokens
        if not (yield from self._read(order, tokens)):
            return None
        yield commit
        memory.pool.prefetch(lacking)
        return tokens

    def _in_turn(self, order: Pull | Prefetch, fetch: Fetch) -> Fetch:
        turns = self._queues[order.source_attempt].turns
        turn: list[Job] = []
        turns.append(turn)
        try:
            if len(turns) > 1:
                yield turn.append
            return (yield from fetch)
        finally:
            turns[:] = [other for other in turns if other is not turn]
            if not turns:
                del self._queues[order.source_attempt]
            elif turns[0]:
                self._clock.at(self._clock.now_s, turns[0].pop(), work=True)

    def _read(self, order: Pull | Prefetch, tokens: int) -> Generator[Wait, None, bool]:
        """Asks the source where the blocks are, copies them, and asks whether they were its."""
        if not tokens:
            return True
        source = self._source_of(order)
        yield partial(self.after, self._overhead_s + self._round_trip_s)
        if not source._holds(order.source_attempt):
            return False
        yield from self._move(tokens, source._outbound, self._inbound)
        yield self.round_trip
        return source._holds(order.source_attempt)

    def _move(self, tokens: int, *links: Link) -> Copy:
        started: list[Transfer] = []
        alone_s = tokens * self._token_s
        try:
            yield lambda resume: started.append(Transfer(self._clock, links, alone_s, resume))
        finally:
            for transfer in started:
                transfer.cancel()

    def _source_of(self, order: Pull | Prefetch) -> Copier:
        source: Copier = order.source.payload.worker.copier
        require(source._weights == self._weights, "KV was ordered across weights")
        return source

    def _holds(self, attempt: int) -> bool:
        sequence = self._memory.sequences.get(attempt)
        return sequence is not None and sequence.blocks > 0
