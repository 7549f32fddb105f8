"""Drives one model's core: events go in as they happen, and one plan a loop turn comes out."""

import asyncio
import logging
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic

from grpc import StatusCode

from baton.hashing import block_hashes
from baton.v1.scheduler_pb2 import ModelOffer
from scheduler_svc.core.messages import Feature, Plan
from scheduler_svc.core.request import Outcome, Request
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server import relay
from scheduler_svc.server.errors import LENGTH, STOP, Ending, overloaded
from scheduler_svc.server.job import Job
from scheduler_svc.server.lobby import Lobby, extra_tokens
from scheduler_svc.server.tokenizing import Result, Tokenizing
from scheduler_svc.server.validation import Passthrough, prompt_bytes
from scheduler_svc.server.vocabulary import Vocabulary
from scheduler_svc.server.witness import Witness

log = logging.getLogger(__name__)

# A timer this late means that the process was frozen, and reports may be waiting to be read.
_FROZEN_AFTER_S = 0.5
_THAW_S = 0.1

_CODES = {
    Outcome.CANCELLED: StatusCode.CANCELLED,
    Outcome.TIMED_OUT: StatusCode.DEADLINE_EXCEEDED,
    Outcome.TOO_LARGE: StatusCode.INVALID_ARGUMENT,
    Outcome.WEIGHTS_GONE: StatusCode.ABORTED,
    Outcome.CUT_OFF: StatusCode.ABORTED,
    Outcome.INVALID: StatusCode.INVALID_ARGUMENT,
    Outcome.FAILED: StatusCode.INTERNAL,
}
_OUTCOMES = {StatusCode.OK: Outcome.FINISHED, StatusCode.DEADLINE_EXCEEDED: Outcome.TIMED_OUT}


@dataclass(repr=False)
class Shared:
    """What all the models of one server have in common."""

    settings: CoreSettings  # a reload replaces them
    attempt_ids: Iterator[int]
    end: Callable[[Job, Ending], None]
    crash: Callable[[Exception], None]
    witness: Witness
    cache_secret: str


class Model:
    def __init__(self, name: str, aliases: tuple[str, ...], shared: Shared) -> None:
        self.name = name
        self.aliases = aliases
        self.adapters: frozenset[str] = frozenset()
        self.core = Scheduler(shared.settings, shared.attempt_ids)
        self.lobby = Lobby(shared.settings, shared.end)
        self.tokenizing: Tokenizing | None = None  # once a worker has supplied the vocabulary
        self.joining = asyncio.Lock()
        self._shared = shared
        self._policy_name = shared.settings.policy
        self._loop = asyncio.get_running_loop()
        self._plan_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = inf

    @property
    def vocabulary(self) -> Vocabulary | None:
        return self.tokenizing.vocabulary if self.tokenizing else None

    @property
    def in_use(self) -> bool:
        return bool(self.core.workers or self.core.waiting or self.lobby or self.joining.locked())

    def offer(self) -> ModelOffer:
        offer = ModelOffer(name=self.name, aliases=self.aliases, ready=self.core.ready)
        if vocabulary := self.vocabulary:
            codec = vocabulary.codec
            offer.context_tokens = vocabulary.context_tokens
            offer.sampling_defaults.CopyFrom(vocabulary.sampling_defaults)
            offer.adapters.extend(sorted(self.adapters))
            for feature in Feature:
                setattr(offer, feature, self.core.offers(feature))
            offer.text = offer.tokens and codec is not None
            offer.chat = offer.tokens and codec is not None and codec.chats
        return offer

    def learn(self, vocabulary: Vocabulary) -> None:
        if self.tokenizing is not None:
            self.tokenizing.vocabulary = vocabulary
            return
        self.tokenizing = Tokenizing(vocabulary, self._prepared)
        for job in self.lobby:
            self.tokenizing.add(job, self._shared.settings.urgency(job.ask.priority))

    # Requests

    def admit(self, job: Job) -> None:
        """Raises Refusal."""
        job.model = self
        if isinstance(job.prompt, Passthrough):
            request = job.new_request(job.prompt.prompt_tokens)
            request.extra_tokens = max(0, prompt_bytes(job.prompt) // 4 - request.prompt_tokens)
            self.submit(job, request)
            return
        resume = job.ask.resume
        if isinstance(job.prompt, array) and not (resume and resume.token_ids):
            if vocabulary := self.vocabulary:
                vocabulary.check(job.ask, job.prompt)
            self._submit_tokens(job, job.prompt)
            return
        if self.tokenizing is None:
            self.lobby.add(job, "no worker of its model has joined")
            accept(job)
        else:
            self.lobby.add(job, job.lobby_wait or "it is being tokenized")
            self.tokenizing.add(job, self._shared.settings.urgency(job.ask.priority))

    def withdraw(self, request: Request, ending: Ending) -> None:
        outcome = _OUTCOMES.get(ending.code, Outcome.CANCELLED)
        self.core.end(request, outcome, monotonic(), ending.message)
        self.plan_soon()

    def set_held(self, job: Job, held: bool) -> None:
        assert job.request is not None
        job.held = held
        self.core.set_held(job.request, held, monotonic())
        self.plan_soon()

    def _prepared(self, job: Job, result: Result) -> None:
        self.lobby.remove(job)
        if isinstance(result, Ending):
            self._shared.end(job, result)
            return
        job.prompt, job.voice, job.loose_text = result.token_ids, result.voice, result.unsent_text
        if result.ending is None:
            self._submit_tokens(job, result.token_ids)
        else:
            job.prompt_tokens = len(result.token_ids)
            accept(job)
            self._shared.end(job, result.ending)

    def _submit_tokens(self, job: Job, token_ids: "array[int]") -> None:
        ask = job.ask
        salt = self._shared.cache_secret + self._shared.settings.cache_salt(ask.tenant)
        request = job.new_request(len(token_ids))
        request.encoder_spans = tuple(range(at, at + size) for at, size, _ in ask.encoder_spans)
        request.extra_tokens = extra_tokens(ask)
        request.hash_blocks = partial(_hash_blocks, token_ids, salt, ask.encoder_spans)
        if ask.resume:
            request.output, request.weights = ask.resume.token_ids, ask.resume.weights
        self.submit(job, request)

    def submit(self, job: Job, request: Request) -> None:
        self.core.submit(request, monotonic())
        if request.outcome in (None, Outcome.FINISHED):
            accept(job)
        else:
            job.loose_text = ""  # a refused resume gets its text when it is next accepted
        self.plan_soon()

    # Plans

    def plan_soon(self) -> None:
        if not self._plan_due:
            self._plan_due = True
            self._loop.call_soon(self._plan)

    def _plan(self) -> None:
        now_s = monotonic()
        if now_s > self._timer_at_s + _FROZEN_AFTER_S:
            self._set_timer(inf)
            self._loop.call_later(_THAW_S, self._plan)
            return
        self._plan_due = False
        try:
            self._carry_out(self.core.plan(now_s))
        except Exception as error:  # the books can no longer be trusted
            self._shared.crash(error)

    def _carry_out(self, plan: Plan) -> None:
        self._shared.witness.planned(self, plan)
        for worker, orders in plan.orders.items():
            worker.payload.send_orders(orders)
        relay.tokens(plan.advanced, self._shared.end)
        for request, piece in plan.relayed:
            relay.reply(request.payload, piece, self._shared.end)
        for request in plan.ended:
            job: Job = request.payload
            request.payload = request.hash_blocks = None  # leaves no cycle for the collector
            if job.ending is None:
                self._shared.end(job, _ending(request, job))
        for worker in plan.drained:
            worker.payload.report_drained()
        # A timer that is too early costs one idle plan, which is less than moving it every time.
        if plan.wake_at_s is not None and plan.wake_at_s < self._timer_at_s:
            self._set_timer(max(plan.wake_at_s, monotonic()))
        if self.core.policy_name != self._policy_name:
            self._note_policy()

    def _set_timer(self, at_s: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at_s = None, at_s
        if at_s < inf:
            self._timer = self._loop.call_later(timer_delay_s(at_s), self._on_timer)

    def _on_timer(self) -> None:
        if monotonic() <= self._timer_at_s + _FROZEN_AFTER_S:
            self._timer, self._timer_at_s = None, inf
        self.plan_soon()

    def _note_policy(self) -> None:
        self._policy_name, wanted = self.core.policy_name, self._shared.settings.policy
        if self._policy_name != wanted:
            log.warning(
                "model %s uses the policy %s, because %s needs a prefix cache and there is none",
                *(self.name, self._policy_name, wanted),
            )


def accept(job: Job) -> None:
    if not job.accepted:
        job.accepted = True
        job.outbox.touch(job)


def timer_delay_s(at_s: float) -> float:
    """uvloop rounds to milliseconds, and a timer that fired early would spin."""
    return max(at_s - monotonic(), 0.0) + 0.001


def _hash_blocks(
    token_ids: "array[int]", salt: str, spans: tuple[tuple[int, int, bytes], ...], block_tokens: int
) -> "array[int]":
    return block_hashes(token_ids, block_tokens, salt, spans)


def _ending(request: Request, job: Job) -> Ending:
    assert request.outcome is not None
    if request.outcome is Outcome.FINISHED:
        # A stop token has already ended the job, but a self-paced worker need not report one.
        full = request.prompt_tokens + job.output_tokens >= request.limit
        return LENGTH if full else STOP
    if request.outcome is Outcome.OVERLOADED:
        return overloaded(request.detail)
    quotes = request.outcome is Outcome.INVALID  # a server's own words may
    return Ending(_CODES[request.outcome], request.detail, quotes_prompt=quotes)
