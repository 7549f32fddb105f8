"""A self-paced worker, which makes its own batches, as an inference server does.

It obeys no grants. Each sequence still has one, as an account of the KV ahead of it, so that
admission and preemption work as for any other worker.
"""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from math import inf
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.server_cache import ServerCache
from scheduler_svc.core.messages import (
    CachedBlocks,
    Feature,
    ProtocolViolation,
    Relayed,
    Report,
    UpdateKind,
    WorkerSpec,
)
from scheduler_svc.core.state.entities import Attempt, Request
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.plan import Advance
from scheduler_svc.core.state.reasons import Note
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.workers.base import BaseWorker


class _Prompt(NamedTuple):
    hashes: Sequence[int]
    prefill_ms: float  # for the part that the server was thought to lack


class ServerWorker(BaseWorker):
    stepped = False

    def __init__(self, spec: WorkerSpec, state: SchedulerState, cached: CachedBlocks) -> None:
        super().__init__(spec, state, cached)
        index = state.fleet.prefixes
        self._cache = self.server_cache = ServerCache(
            spec.kv_blocks, partial(index.add, self), partial(index.remove, self)
        )
        self._sent: dict[Attempt, _Prompt] = {}

    def forget(self) -> None:
        super().forget()
        while self._sent:
            self._cache.note_ended(self._sent.popitem()[1].hashes, self._state.now_s)
        self._cache.clear()

    def prefix_of(self, request: Request) -> Sequence[int]:
        return request.hashes(self.spec.block_tokens)

    def cached_tokens(self, request: Request) -> int:
        if request.owner:
            return super().cached_tokens(request)
        blocks = self._cache.cached(self.prefix_of(request), not request.relayed)
        return min(blocks * self.spec.block_tokens, request.length - 1)

    @property
    def cached_blocks(self) -> int:
        return self._cache.blocks

    def reusable_tokens(self, request: Request) -> int:
        return super().reusable_tokens(request) if request.owner else self.cached_tokens(request)

    def wait_ms(self, now_s: float) -> float:
        """For the prompts that it is computing. Of a whole reply, nothing tells when that ends."""
        prompts = (self._sent.get(each) for each in self.prefilling if not each.request.whole)
        return super().wait_ms(now_s) + sum([each.prefill_ms for each in prompts if each])

    def wants_prompt(self, request: Request, ahead: Sequence[Request], now_s: float) -> bool:
        """Goes by the prompts that have no output. A passthrough may show none until its end."""
        rank, prompts = request.rank(), (attempt.request for attempt in self.prefilling)
        backlog = (r for r in prompts if not r.relayed and r.rank() < rank)
        return (
            sum(r.length for r in backlog) < tuning.SERVER_BACKLOG_BATCHES * self.spec.batch_tokens
        )

    def is_idle(self, attempt: Attempt) -> bool:
        return False

    def unreported_tokens(self, attempt: Attempt, now_s: float) -> int:
        return 0 if attempt.prefilled else attempt.request.length + attempt.unseen_tokens(now_s)

    def unreported_share(self, attempt: Attempt) -> float:
        """Its prompts share the time until their first output."""
        timed = attempt in self.prefilling and not attempt.request.relayed
        return 1 / len(self.prefilling) if timed else 0.0

    # Orders

    def place(self, attempt_id: int, request: Request, decodes: bool, now_s: float) -> Attempt:
        attempt = super().place(attempt_id, request, decodes, now_s)
        attempt.ordered = request.length
        if not request.owner:
            attempt.reusable = 0  # until its server has said
            prefill_ms = self.timing.prefill_ms(self.cached_tokens(request), request.length)
            self._sent[attempt] = prompt = _Prompt(self.prefix_of(request), prefill_ms)
            self._cache.note_sent(prompt.hashes, now_s)
        if decodes and not (request.owner or request.preemptions):
            request.record(now_s, Note(self._way(request)))
        return attempt

    def _way(self, request: Request) -> str:
        if not request.relayed:
            return "it runs as tokens, so it can be preempted and moved"
        if not request.ties:
            way = "as tokens that its server renders and parses, so it can be preempted and moved"
        elif self.spec.can_evict:
            way = "as a passthrough that its engine can evict and resume"
        elif request.whole:
            way = "as a passthrough, which starts again if it is preempted"
        else:
            way = "as a passthrough, which is pinned once it has output"
        return f"it runs {way}" + f" (because of {request.why_passed})" * bool(request.why_passed)

    def close(self, attempt: Attempt) -> None:
        """Only by now has its server said how long the prompt was, and how much was cached."""
        if attempt.fresh:
            self._state.next.plan.prefilled_tokens += max(0, attempt.ordered - attempt.reusable)
        if prompt := self._sent.pop(attempt, None):
            self._cache.note_ended(prompt.hashes, self._state.now_s)
        super().close(attempt)

    def _hold_on_host(self, attempt: Attempt, blocks: int) -> None:
        """Its engine frees the KV of an attempt that it evicts."""

    def _pull_timeout_s(self, request: Request) -> float:
        """Its transfer cannot be told from its other work, so it watches the time itself."""
        return inf

    # Reports

    def _check(self, report: Report) -> None:
        relayed = (piece.attempt for piece in report.relayed)
        self._require_known({*report.attempts, *relayed, *report.cached_tokens})
        if report.batch is not None:
            raise ProtocolViolation("a report has a batch, and none was ordered")
        if report.runs:
            raise ProtocolViolation("a report has runs, and the worker is self-paced")

    def _read_output(self, report: Report, completed: list[Request]) -> None:
        if report.cache:
            self._cache.read(report.cache, self._state.now_s)
        for attempt_id, tokens in report.cached_tokens.items():
            self._read_cached(self.attempts[attempt_id], tokens)
        plan = self._state.next.plan
        advanced: list[Request] = []
        token_ids = array("i")
        plan.advanced.append(Advance(advanced, 1, token_ids))
        for attempt_id, token in zip(report.attempts, report.token_ids, strict=True):
            attempt = self._writing(attempt_id, relayed=False)
            request = attempt.request
            if not attempt.current:
                continue
            if request.length >= request.limit:
                raise ProtocolViolation(f"attempt {attempt_id} has a token past its max_tokens")
            request.output.append(token)
            advanced.append(request)
            token_ids.append(token)
            self._advanced(attempt, 1)
            if request.length == request.limit:
                completed.append(request)
        for piece in report.relayed:
            self._read_relayed(piece)
        plan.output_tokens += len(report.attempts)
        if 0 < report.max_sequences < self.spec.max_sequences:
            self._lower_limit(report.max_sequences)

    def _read_cached(self, attempt: Attempt, tokens: int) -> None:
        attempt.reusable = tokens
        if attempt.current and not (attempt.started_at_tokens or attempt.request.preemptions):
            attempt.request.cached_tokens = tokens

    def _read_relayed(self, relayed: Relayed) -> None:
        attempt, state = self._writing(relayed.attempt, relayed=True), self._state
        request = attempt.request
        if attempt.released:
            return  # it was preempted just before this, and will go on from what came earlier
        claims_whole = request.whole and request.ties and Feature.PASSTHROUGH in request.needs
        if claims_whole and relayed.whole is False:
            # It was let into the room that is kept from pinned work.
            why = "passthrough.whole is set, and the reply is a stream"
            state.end(request, Outcome.INVALID, why)
            return
        if request.ties:
            state.tie(attempt)
        if relayed.whole and not request.whole:
            state.set_whole(request)
        if relayed.prompt_tokens not in (0, request.prompt_tokens):
            state.correct_prompt(attempt, relayed.prompt_tokens)
        state.next.plan.relayed.append((request, relayed.piece))
        self._count(request, relayed.output_tokens)

    def _lower_limit(self, max_sequences: int) -> None:
        """Those that wait inside the server come back, where an urgent request can pass them."""
        self._state.fleet.set_max_sequences(self, max_sequences)
        running = [a for a in (*self.decoding, *self.prefilling) if not a.request.owner]
        running.sort(key=lambda a: (not a.request.tied, not a.prefilled, a.id))
        for attempt in running[max_sequences:]:
            if not attempt.request.tied:
                why = f"{self.name} proved to run only {max_sequences} sequences at once"
                self._state.requeue(attempt.request, Note(why))

    def _writing(self, attempt_id: int, relayed: bool) -> Attempt:
        attempt = self.attempts[attempt_id]
        if attempt.request.relayed != relayed or attempt.request.owner:
            raise ProtocolViolation(f"attempt {attempt_id} has output of the wrong kind")
        if not attempt.decodes or attempt.awaits is UpdateKind.PULLED:
            raise ProtocolViolation(f"attempt {attempt_id} has output, and is not running")
        return attempt

    def _count(self, request: Request, output_tokens: int) -> None:
        """An opaque answer has grown. It is kept short of its limit, as only its engine ends it."""
        most = request.limit - request.prompt_tokens - 1
        new = max(0, min(output_tokens, most) - len(request.output))
        self._state.next.plan.output_tokens += new
        if request.attempt and request.state is not State.SWAPPED:
            request.output.extend(repeat(0, new))
            self._advanced(request.attempt, new)
        elif new:
            self._state.pad_output(request, new)

    def _advanced(self, attempt: Attempt, tokens: int) -> None:
        request, state = attempt.request, self._state
        request.flow.serve(tokens)
        if request.first_token_s is None:
            state.begin_answer(attempt, request.cached_tokens)
        if not attempt.prefilled:
            self._prefilled(attempt)
            if request.state is State.PREFILLING:
                state.set_state(request, State.DECODING)
        if len(request.output) > attempt.renew_at and attempt in self.decoding:
            self.grants.due[attempt] = None
        state.next.note_stepped(self)

    def _prefilled(self, attempt: Attempt) -> None:
        attempt.prefilled = True
        self.reindex(attempt)
        attempt.request.flow.serve(attempt.ordered)
        if attempt.request.owner:
            self._state.next.plan.prefilled_tokens += attempt.ordered
        else:
            attempt.fresh = attempt.ordered
        self._replan()

    def _ready_to_hand_off(self, attempt: Attempt, ticket: bytes) -> None:
        if attempt.decodes or attempt.prefilled:
            super()._ready_to_hand_off(attempt, ticket)
        attempt.ticket = ticket
        self._prefilled(attempt)
        self.vacate(attempt, blocks=False)
        self._state.set_state(attempt.request, State.PREFILLED)

    def _may_finish(self, attempt: Attempt, report: Report) -> bool:
        return attempt.decodes

    def _finished(self, attempt: Attempt) -> None:
        if ran_ms := (self._state.now_s - attempt.started_s) * 1e3:
            written = len(attempt.request.output) - attempt.started_at_tokens
            self.timing.answer.observe(written, ran_ms)
        super()._finished(attempt)

    def _read_step(self, report: Report) -> None:
        super()._read_step(report)
        if not self.grants.out_of_blocks:
            self.growth.went_well()
