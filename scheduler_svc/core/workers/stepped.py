"""A worker that runs the batches and the grants that it is given, as Baton's own do."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from baton.costs import StepShape
from baton.decode_runs import DecodeRun, split
from scheduler_svc.core import tuning
from scheduler_svc.core.batching.chunks import BatchBuilder, next_batch
from scheduler_svc.core.cache.copies import Unsaved
from scheduler_svc.core.messages import (
    BatchDone,
    CachedBlocks,
    ProtocolViolation,
    Report,
    UpdateKind,
    WorkerSpec,
)
from scheduler_svc.core.placement import prefetch
from scheduler_svc.core.state.entities import Attempt, Request
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.plan import Advance, Batch, Chunk, Prefetch
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import recent_slack
from scheduler_svc.core.tiers import loads, saves
from scheduler_svc.core.workers.base import BaseWorker
from scheduler_svc.core.workers.running_batch import RunningBatch


class _PendingBatch(NamedTuple):
    chunks: Sequence[tuple[Attempt, Chunk]]
    predicted_ms: float


class SteppedWorker(BaseWorker):
    stepped = True

    def __init__(self, spec: WorkerSpec, state: SchedulerState, cached: CachedBlocks) -> None:
        super().__init__(spec, state, cached)
        self._batches: deque[_PendingBatch] = deque()
        self._batches_done = 0
        self._running: RunningBatch | None = None

    def forget(self) -> None:
        super().forget()
        self._batches.clear()
        self._running = None

    def reindex(self, attempt: Attempt) -> None:
        super().reindex(attempt)
        if attempt.prefilled and attempt.decodes:
            self._running = None

    def place(self, attempt_id: int, request: Request, decodes: bool, now_s: float) -> Attempt:
        attempt = super().place(attempt_id, request, decodes, now_s)
        attempt.seeking = bool(attempt.hashes)
        return attempt

    def close(self, attempt: Attempt) -> None:
        """Its answer is cached like its prompt, and both may be wanted by a next turn."""
        request, released, had_blocks = attempt.request, self.kv.released, attempt.blocks > 0
        if had_blocks and attempt.prefilled and self._caches_answer(request):
            self._hash_answer(attempt)
        super().close(attempt)
        if not (request.turn and had_blocks and attempt.hashes):
            return
        if attempt.current or request.state is State.ENDED:
            if request.turn.session.unsaved and not attempt.prefilled:
                return  # the turn before has more
            entry = Unsaved(request.turn.session, attempt.hashes, released)
            self._state.cache.leave_on(self, entry)
        elif request.turn.resident:
            self._state.cache.note_duplicate(self, attempt.hashes, just_released=True)

    def _hash_answer(self, attempt: Attempt) -> None:
        request, hashes, size = attempt.request, attempt.hashes, self.spec.block_tokens
        blocks = min((request.length - 1) // size, attempt.blocks) - len(hashes)
        if blocks > 0 and request.hash_answer and self.kv.cached(hashes) == len(hashes):
            more = request.hash_answer(size, hashes, request.output)[:blocks]
            attempt.hashes = array("Q", hashes) + array("Q", more)
            self.kv.extend(hashes, attempt.hashes)

    def _hold_on_host(self, attempt: Attempt, blocks: int) -> None:
        resizes = self.has_host_cache and blocks != attempt.host_blocks
        super()._hold_on_host(attempt, blocks)
        if resizes:
            self.host.resize(self.spec.host_cache_room(self.host_used), self._state.now_s)
            self._state.cache.order_drops(self)

    def wants_prompt(self, request: Request, ahead: Sequence[Request], now_s: float) -> bool:
        if not ahead or self.batches_in_flight >= self.spec.batches_in_flight:
            return not ahead  # with its batches all in flight, it gets one prompt to have ready
        slack = recent_slack(self, now_s)
        taken = sum(min(other.unfilled_tokens, self.longest_chunk_tokens) for other in ahead)
        return taken < slack.chunk_tokens(slack.shape, 0, request.urgency, request.promoted)

    def is_idle(self, attempt: Attempt) -> bool:
        no_chunk = attempt.request.state is State.PREFILLING and not attempt.chunks_in_flight
        return no_chunk or attempt in self.grants.skipping

    def outstanding(self) -> Iterator[object]:
        """Also its oldest batch and its next tokens."""
        yield from super().outstanding()
        if self._batches:
            yield ("batch", self._batches_done)
        for attempt in self.decoding:
            if (
                attempt.awaits is not UpdateKind.PULLED
                and attempt.granted >= attempt.request.length
            ):
                yield (attempt.id, attempt.request.length)

    def longest_batch_s(self) -> float:
        return max((batch.predicted_ms / 1e3 for batch in self._batches), default=0.0)

    # Orders

    def grant(self, attempts: Sequence[Attempt], positions: list[int]) -> None:
        super().grant(attempts, positions)
        self._state.next.order_grants(self, [attempt.id for attempt in attempts], positions)
        if self._running:
            self._running.grants_changed()

    def revoke(self, attempt: Attempt) -> None:
        attempt.revoked, attempt.granted = max(attempt.revoked, attempt.granted), 0
        self.grants.skipping[attempt] = None
        self.slack_cache.stale = True
        self._state.next.order_grants(self, [attempt.id], [0])

    def order_batches(self) -> None:
        state = self._state
        for attempt in self.prefilling:
            if attempt.seeking and (self.has_host_cache or self.shares):
                loads.seek(state, attempt)
            else:
                attempt.seeking = False
        while self.prefilling and self.batches_in_flight < self.spec.batches_in_flight:
            batch = next_batch(state, self)
            if not batch.chunks:
                return
            self._order_batch(batch)
            if state.queues.new or state.queues.recompute or state.overdue.members:
                self._replan()  # let the queue top it up before the next batch is cut
                return

    def _order_batch(self, batch: BatchBuilder) -> None:
        state, block_tokens = self._state, self.spec.block_tokens
        for attempt, (_, start, end, encode) in batch.chunks:
            attempt.ordered = end
            attempt.chunks_in_flight += 1
            if encode:
                attempt.encoded = encode[-1] + 1
            self.kv.mark_written(attempt.hashes, end // block_tokens)
            attempt.request.flow.serve(end - start)
            state.next.note_ran(attempt)
            state.time_wait(attempt.request)
            state.overdue.charge_prefill(attempt.request, self.timing.prefill_ms(start, end) / 1e3)
        predicted_ms = self.timing.step_ms(batch.shape)
        self._batches.append(_PendingBatch(batch.chunks, predicted_ms))
        self.batches_in_flight += 1
        start_s, steps = self.next_batch_at(state.now_s)
        self.free_at_s, self.steps_ahead = start_s + predicted_ms / 1e3, steps + 1
        self.slack_cache.stale = True
        self._touch(self)
        state.next.order(self, Batch([chunk for _, chunk in batch.chunks]))

    def _prefetch(self, attempt: Attempt) -> None:
        """Has the blocks that it has computed so far sent ahead."""
        block_tokens = self.spec.block_tokens
        ready = min(attempt.computed // block_tokens, len(attempt.hashes))
        unsent_ms = self.timing.link.ms((ready - attempt.prefetched_blocks) * block_tokens)
        if attempt.decodes or attempt.leaving or unsent_ms < tuning.LEAST_PREFETCH_MS:
            return
        if (target := prefetch.choose_target(self._state, attempt)) is None:
            return
        sent = attempt.prefetched_blocks if target is attempt.prefetch_target else 0
        first = max(sent, target.kv.cached(attempt.hashes))
        attempt.prefetch_target, attempt.prefetched_blocks = target, ready
        if first < ready <= target.free_blocks:
            new_blocks = ready - target.kv.held(attempt.hashes)
            if saves.save_first(self._state, attempt.request, target, new_blocks):
                attempt.prefetched_blocks = first
                return
            hashes = attempt.hashes[first:ready]
            target.kv.mark_cached(attempt.hashes[:ready])
            self._state.next.order(target, Prefetch(self, attempt.id, first, hashes))

    def _pull_timeout_s(self, request: Request) -> float:
        expected_s = self.timing.link.ms(request.length) / 1e3
        return tuning.SLOW_TRANSFER * expected_s + self.settings.transfer_timeout_s

    # Reports

    def _check(self, report: Report) -> None:
        if report.relayed:
            raise ProtocolViolation("a report has relayed output, and the worker is not self-paced")
        if report.attempts:
            self._require_distinct(report.attempts)
        if report.batch is None:
            return
        if not self._batches:
            raise ProtocolViolation("a report has a batch, and none was ordered")
        sizes = [chunk.end - chunk.start for _, chunk in self._batches[0].chunks]
        if not len(sizes) == len(report.batch.computed) == len(report.batch.fresh):
            raise ProtocolViolation(
                f"a batch of {len(sizes)} chunks is reported with another count"
            )
        if any(fresh > size for size, fresh in zip(sizes, report.batch.fresh, strict=True)):
            raise ProtocolViolation("a chunk is reported with more fresh tokens than it has")

    def _require_distinct(self, attempt_ids: Sequence[int]) -> None:
        if len(distinct := set(attempt_ids)) != len(attempt_ids):
            raise ProtocolViolation("a report has two tokens for one attempt")
        self._require_known(distinct)

    def _read_output(self, report: Report, completed: list[Request]) -> None:
        for run in report.runs:
            completed += self._read_run(run)
        chunks: Sequence[tuple[Attempt, Chunk]] = ()
        if report.batch is not None:
            chunks = self._batches.popleft().chunks
            self.batches_in_flight -= 1
            self._batches_done += 1
        if report.attempts:
            self._read_last_step(report, chunks, completed)
        if report.batch is not None:
            self._read_batch(chunks, report.batch, report.attempts)

    def _read_last_step(
        self, report: Report, chunks: Sequence[tuple[Attempt, Chunk]], completed: list[Request]
    ) -> None:
        """The first tokens of prompts, and the decodes of a worker that sends no runs."""
        tokens = dict(zip(report.attempts, report.token_ids, strict=True))
        firsts = [
            (each, tokens.pop(each.id))
            for each, chunk in chunks
            if each.id in tokens and not each.prefilled and chunk.end == each.request.length
        ]
        if tokens:
            run = DecodeRun(array("Q", [*tokens]), 1, array("i", [*tokens.values()]))
            completed += self._read_run(run)
        plan = self._state.next.plan
        plan.output_tokens += len(firsts)
        for attempt, token in firsts:
            if _counts(attempt):
                _require_running(attempt)
                request = attempt.request
                request.output.append(token)
                request.flow.serve(1)
                plan.advanced.append(Advance([request], 1, array("i", [token])))
                completed += [request] * (request.length >= request.limit)

    def _read_run(self, run: DecodeRun) -> list[Request]:
        """Returns the requests that reached their limit."""
        if self._running is None or self._running.ids != run.attempts:
            self._require_distinct(ids := run.attempts.tolist())
            self._running = RunningBatch(run.attempts, [*map(self.attempts.__getitem__, ids)])
        due, unusual = self._running.due_within(run.steps)
        if not all(map(_counts, unusual)):
            self._running = None  # it would outlast an attempt that never decoded
            rest = _keeping(run, [_counts(self.attempts[each]) for each in run.attempts])
            return self._read_run(rest) if rest.attempts else []
        for attempt in unusual:
            _check_decode(attempt, run.steps)
        plan = self._state.next.plan
        plan.advanced.append(self._running.advance(run))
        plan.output_tokens += len(run.token_ids)
        if not due:
            return []
        self.grants.due.update(dict.fromkeys(filter(self.decoding.__contains__, due)))
        return [a.request for a in unusual if a.request.length >= a.request.limit]

    def _read_batch(
        self, chunks: Sequence[tuple[Attempt, Chunk]], done: BatchDone, sampled: Sequence[int]
    ) -> None:
        self._touch(self)
        self._replan()
        for (attempt, chunk), computed, fresh in zip(chunks, *done, strict=True):
            request = attempt.request
            attempt.chunks_in_flight -= 1
            attempt.fresh += fresh
            self._state.next.plan.prefilled_tokens += fresh
            if attempt.current and chunk.end < request.length and attempt.id in sampled:
                if not attempt.prefilled:
                    self._prefilled(attempt)
                continue
            if not attempt.current or attempt.released:
                # Whether it ran is unknown if the sequence is gone, and a wrong "no" costs nothing.
                computed = max(computed, chunk.start)
            if computed < chunk.end:
                self.kv.mark_missing(attempt.hashes, computed // self.spec.block_tokens)
            if attempt.current and not attempt.prefilled:
                # A last chunk that gave no token has to be run again, like one that was skipped.
                attempt.computed = min(computed, chunk.end - (chunk.end == request.length))
                attempt.missed |= attempt.computed < chunk.end
                attempt.rewind_if_missed()
                self._state.time_wait(request)
                self._prefetch(attempt)

    def _prefilled(self, attempt: Attempt) -> None:
        """Its last chunk has given a token."""
        request, state = attempt.request, self._state
        attempt.prefilled = True
        if request.first_token_s is None:
            state.begin_answer(attempt, max(0, request.length - 1 - attempt.fresh))
            if attempt.hashes:
                request.reused = loads.reused(attempt)
                request.record(state.now_s, request.reused)
        if request.turn:
            state.cache.note_resident(request.turn)
        self.reindex(attempt)
        if request.state is not State.PREFILLING or request.length == request.limit:
            return
        if attempt.decodes:
            self._watch_grant(attempt)
            self.grants.due[attempt] = None
            state.set_state(request, State.DECODING)
        else:
            self.vacate(attempt, blocks=False)
            state.set_state(request, State.PREFILLED)

    def _may_finish(self, attempt: Attempt, report: Report) -> bool:
        in_runs = any(attempt.id in run.attempts for run in report.runs)
        return in_runs or attempt.id in report.attempts

    def _read_step(self, report: Report) -> None:
        """Also works out when a batch ordered now would start."""
        super()._read_step(report)
        step = report.step
        if step is not None and step.shape.decodes and not self.grants.out_of_blocks:
            self.growth.went_well(sum([run.steps for run in report.runs]) or 1)
        if step is not None:
            plain = StepShape(step.shape.decodes, step.shape.context_tokens)
            self.plain_step_s = self.timing.step_ms(plain) / 1e3 if plain.decodes else 0.0
        self.steps_ahead = len(self._batches)
        self.free_at_s = (
            self._state.now_s + sum([each.predicted_ms for each in self._batches]) / 1e3
        )


def _counts(attempt: Attempt) -> bool:
    """Tokens that crossed the order to release are dropped, once the request has moved on."""
    return attempt.request.attempt is attempt or not attempt.released


def _keeping(run: DecodeRun, kept: list[bool]) -> DecodeRun:
    token_ids = b"".join(compress(split(run.token_ids, run.steps), kept))
    return DecodeRun(array("Q", compress(run.attempts, kept)), run.steps, array("i", token_ids))


def _require_running(attempt: Attempt) -> None:
    arriving = attempt.awaits in (UpdateKind.PULLED, UpdateKind.SWAPPED_IN)
    if arriving or not (attempt.has_slot and attempt.current):
        raise ProtocolViolation(f"attempt {attempt.id} has a token, and is not running")


def _check_decode(attempt: Attempt, steps: int) -> None:
    _require_running(attempt)
    if not attempt.prefilled:
        raise ProtocolViolation(f"attempt {attempt.id} has a token before its last chunk")
    if attempt.request.length + steps - 1 > max(attempt.granted, attempt.revoked):
        raise ProtocolViolation(f"attempt {attempt.id} has a token past its grant")
