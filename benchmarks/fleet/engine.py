"""A pretended worker's engine: it obeys worker.proto, and only waits where a GPU would compute.

It keeps no blocks. Prompts are random, so all that a cache could hold is a request's own earlier
KV, and the scheduler's word is taken for that.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic

from baton.costs import StepShape
from baton.decode_runs import ReportBatcher
from baton.profile import Profile
from baton.v1 import worker_pb2 as pb
from benchmarks.fleet.traffic import Script

BLOCK_TOKENS = 16
EOS_TOKEN = 0
_TOKEN = 1000  # two bytes on the wire, like most


@dataclass(slots=True, eq=False)
class _Sequence:
    attempt: int
    length: int
    end: int
    carried_over: bool
    computed: int = 0
    grant: int = 0
    filled: bool = False


class Engine:
    """`profile` is already slowed. With no `batcher` every step is reported."""

    def __init__(
        self,
        profile: Profile,
        peers: Mapping[str, "Engine"],
        batcher: ReportBatcher | None,
        send: Callable[[pb.AttachRequest], None],
    ) -> None:
        self._costs, self._peers, self._batcher, self._send = profile.costs, peers, batcher, send
        self._token_s = profile.kv_bytes_per_token / (profile.link_gb_s * 1e9)
        self._round_trip_s = 2 * profile.message_ms / 1e3
        self._call_later = asyncio.get_running_loop().call_later
        self._sequences: dict[int, _Sequence] = {}
        self._batches: deque[list[pb.Chunk]] = deque()
        self._inbox: list[Callable[[], None]] = []
        self._updates: list[pb.Update] = []
        self._prefetched_tokens: dict[int, int] = {}  # by the source's attempt
        self._last_step: tuple[float, StepShape] | None = None  # not yet reported
        self._busy = False
        self._free_s = self._link_in_free_s = self._link_out_free_s = 0.0

    def receive(self, orders: pb.Orders) -> None:
        self._between_steps(partial(self._apply_all, orders))

    def _between_steps(self, action: Callable[[], None]) -> None:
        self._inbox.append(action)
        if not self._busy:
            self._free_s = monotonic()
            self._start_step()

    # Orders

    def _apply_all(self, orders: pb.Orders) -> None:
        for order in orders.orders:
            match kind := order.WhichOneof("order"):
                case "grants":
                    self._grant(order.grants)
                case "place":
                    self._place(order.place)
                case "batch":
                    self._batches.append(list(order.batch.chunks))
                case "pull":
                    self._pull(order.pull)
                case "prefetch":
                    self._prefetch(order.prefetch)
                case "pause" | "swap_out" | "swap_in" | "release":
                    if sequence := self._sequences.get(getattr(order, kind)):
                        getattr(self, f"_{kind}")(sequence)
                case _:
                    raise NotImplementedError(f"a pretended worker was ordered to {kind}")

    def _grant(self, grants: pb.Grants) -> None:
        for attempt, position in zip(grants.attempts, grants.positions, strict=True):
            if sequence := self._sequences.get(attempt):
                sequence.grant = position

    def _place(self, place: pb.Place) -> None:
        script = Script.of_seed(place.sampling.seed)
        length = len(place.token_ids) or len(place.packed_token_ids) // 4
        end = place.prompt_tokens + min(script.output_tokens, place.sampling.max_tokens)
        self._sequences[place.attempt] = _Sequence(place.attempt, length, end, script.carried_over)

    def _pause(self, sequence: _Sequence) -> None:
        self._stop(sequence)
        self._update(sequence, pb.UPDATE_KIND_PAUSED)

    def _swap_out(self, sequence: _Sequence) -> None:
        self._stop(sequence)
        self._swap(sequence, pb.UPDATE_KIND_SWAPPED_OUT)

    def _swap_in(self, sequence: _Sequence) -> None:
        self._swap(sequence, pb.UPDATE_KIND_SWAPPED_IN)

    def _release(self, sequence: _Sequence) -> None:
        del self._sequences[sequence.attempt]
        self._update(sequence, pb.UPDATE_KIND_RELEASED)

    def _stop(self, sequence: _Sequence) -> None:
        sequence.grant = 0
        for batch in self._batches:
            for chunk in batch:
                if chunk.attempt == sequence.attempt:
                    chunk.start = chunk.end = 0

    def _update(self, sequence: _Sequence, kind: pb.UpdateKind, tokens: int = 0) -> None:
        copy_ms = tokens * self._token_s * 1e3
        self._updates.append(
            pb.Update(
                attempt=sequence.attempt, kind=kind, copied_tokens=tokens, duration_ms=copy_ms
            )
        )

    # Copies

    def _swap(self, sequence: _Sequence, kind: pb.UpdateKind) -> None:
        filled, sequence.filled = sequence.filled, False
        copy_s = sequence.computed * self._token_s
        self._land_after(copy_s, sequence, kind, sequence.computed, filled)

    def _pull(self, pull: pb.Pull) -> None:
        cached_tokens = self._prefetched_tokens.pop(pull.source_attempt, 0)
        if sequence := self._sequences.get(pull.attempt):
            sequence.computed = pull.end
            tokens = 0 if sequence.carried_over else max(0, pull.end - cached_tokens)
            wait_s = self._reserve_link(self._peers[pull.source_address], tokens)
            self._land_after(wait_s, sequence, pb.UPDATE_KIND_PULLED, tokens, filled=True)

    def _prefetch(self, prefetch: pb.Prefetch) -> None:
        source, blocks = self._peers[prefetch.source_address], len(prefetch.block_hashes)
        sequence = source._sequences.get(prefetch.source_attempt)
        if sequence and not sequence.carried_over:
            self._reserve_link(source, blocks * BLOCK_TOKENS)
            end = (prefetch.first_block + blocks) * BLOCK_TOKENS
            self._prefetched_tokens[prefetch.source_attempt] = end

    def _reserve_link(self, source: "Engine", tokens: int) -> float:
        """Returns the time until the copy has arrived."""
        now_s = monotonic()
        end_s = max(now_s, self._link_in_free_s, source._link_out_free_s) + tokens * self._token_s
        self._link_in_free_s = source._link_out_free_s = end_s
        return end_s - now_s + self._round_trip_s

    def _land_after(
        self, wait_s: float, sequence: _Sequence, kind: pb.UpdateKind, tokens: int, filled: bool
    ) -> None:
        def land() -> None:
            if sequence.attempt in self._sequences:
                sequence.filled = filled
                self._update(sequence, kind, tokens)

        self._call_later(wait_s, self._between_steps, land)

    # Steps

    def _start_step(self) -> None:
        inbox, self._inbox = self._inbox, []
        for action in inbox:
            action()
        decodes = [s for s in self._sequences.values() if s.computed < s.grant and s.filled]
        if self._updates or (self._last_step and (self._batches or not decodes)):
            self._report(pb.AttachRequest())
        self._busy = bool(decodes or self._batches)
        if not self._busy:
            return
        shape = StepShape(len(decodes), sum([s.length for s in decodes]))
        done, prefilled = None, list[_Sequence]()
        if self._batches:
            shape, done, prefilled = self._run_batch(shape)
        step_ms = self._costs.step_ms(shape) if decodes or shape.chunk_tokens else 0.0
        self._free_s += step_ms / 1e3  # not from now, or late timers would add up
        wait_s = self._free_s - monotonic()
        self._call_later(wait_s, self._end_step, step_ms, shape, decodes, done, prefilled)

    def _run_batch(self, shape: StepShape) -> tuple[StepShape, pb.BatchDone, list[_Sequence]]:
        done, prefilled = pb.BatchDone(), []
        for chunk in self._batches.popleft():
            sequence, fresh = self._sequences.get(chunk.attempt), 0
            if sequence and sequence.computed < chunk.end:
                if not sequence.carried_over:
                    start = max(chunk.start, sequence.computed)
                    shape, fresh = shape.with_chunk(start, chunk.end), chunk.end - start
                sequence.computed = chunk.end
                if chunk.end == sequence.length:
                    sequence.filled = True
                    prefilled.append(sequence)
            done.computed.append(sequence.computed if sequence else 0)
            done.fresh.append(fresh)
        return shape, done, prefilled

    def _end_step(
        self,
        step_ms: float,
        shape: StepShape,
        decodes: list[_Sequence],
        done: pb.BatchDone | None,
        prefilled: list[_Sequence],
    ) -> None:
        if step_ms:
            self._last_step = (step_ms, shape)
        batcher = self._batcher
        if batcher and decodes:
            batcher.add(*self._sample(decodes))
        attempts, token_ids = self._sample(prefilled if batcher else decodes + prefilled)
        if not batcher or done is not None or self._updates or batcher.is_due(self._free_s):
            report = {"batch": done, "attempts": attempts, "token_ids": token_ids}
            self._report(pb.AttachRequest(report=report))
        self._start_step()

    def _sample(self, sequences: list[_Sequence]) -> tuple[list[int], list[int]]:
        token_ids = [_TOKEN] * len(sequences)
        for index, sequence in enumerate(sequences):
            sequence.computed = sequence.length
            sequence.length += 1
            if sequence.length == sequence.end:
                token_ids[index] = EOS_TOKEN
                del self._sequences[sequence.attempt]
                self._update(sequence, pb.UPDATE_KIND_FINISHED)
        return [sequence.attempt for sequence in sequences], token_ids

    def _report(self, message: pb.AttachRequest) -> None:
        """Adds all that was held back."""
        report = message.report
        if self._last_step:
            step, (step_ms, shape) = report.step, self._last_step
            step.duration_ms = step_ms
            step.decodes, step.context_tokens, step.chunk_tokens, step.chunk_pairs = shape
        for attempts, steps, token_ids in self._batcher.take(self._free_s) if self._batcher else ():
            report.runs.add(attempts=attempts.tobytes(), steps=steps, token_ids=token_ids.tobytes())
        report.updates.extend(self._updates)
        self._last_step, self._updates = None, []
        self._send(message)
