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
from scheduler_svc.server.errors import LENGTH, STOP, Status, overloaded
from scheduler_svc.server.requests import output_processor
from scheduler_svc.server.requests.pending import PendingRequests, extra_tokens
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.requests.tokenizer_pool import Result, TokenizerPool
from scheduler_svc.server.requests.tracker import Observer
from scheduler_svc.server.requests.vocabulary import Vocabulary
from scheduler_svc.server.rpc.validation import Passthrough, prompt_bytes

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
    end: Callable[[ServerRequest, Status], None]
    crash: Callable[[Exception], None]
    observer: Observer
    cache_secret: str


class Model:
    def __init__(self, name: str, aliases: tuple[str, ...], shared: Shared) -> None:
        self.name = name
        self.aliases = aliases
        self.adapters: frozenset[str] = frozenset()
        self.core = Scheduler(shared.settings, shared.attempt_ids)
        self.pending = PendingRequests(shared.settings, shared.end)
        self.tokenizing: TokenizerPool | None = None  # once a worker has supplied the vocabulary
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
        return bool(self.core.workers or self.core.waiting or self.pending or self.joining.locked())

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
        self.tokenizing = TokenizerPool(vocabulary, self._prepared)
        for request in self.pending:
            self.tokenizing.add(request, self._shared.settings.urgency(request.params.priority))

    # Requests

    def admit(self, request: ServerRequest) -> None:
        """Raises Refusal."""
        request.model = self
        if isinstance(request.prompt, Passthrough):
            core_request = request.new_request(request.prompt.prompt_tokens)
            core_request.extra_tokens = max(
                0, prompt_bytes(request.prompt) // 4 - core_request.prompt_tokens
            )
            self.submit(request, core_request)
            return
        resume = request.params.resume
        if isinstance(request.prompt, array) and not (resume and resume.token_ids):
            if vocabulary := self.vocabulary:
                vocabulary.check(request.params, request.prompt)
            self._submit_tokens(request, request.prompt)
            return
        if self.tokenizing is None:
            self.pending.add(request, "no worker of its model has joined")
            accept(request)
        else:
            self.pending.add(request, request.pending_reason or "it is being tokenized")
            self.tokenizing.add(request, self._shared.settings.urgency(request.params.priority))

    def withdraw(self, core_request: Request, status: Status) -> None:
        outcome = _OUTCOMES.get(status.code, Outcome.CANCELLED)
        self.core.end(core_request, outcome, monotonic(), status.message)
        self.plan_soon()

    def set_held(self, request: ServerRequest, held: bool) -> None:
        assert request.core_request is not None
        request.held = held
        self.core.set_held(request.core_request, held, monotonic())
        self.plan_soon()

    def _prepared(self, request: ServerRequest, result: Result) -> None:
        self.pending.remove(request)
        if isinstance(result, Status):
            self._shared.end(request, result)
            return
        request.prompt, request.detokenizer, request.loose_text = (
            result.token_ids,
            result.detokenizer,
            result.unsent_text,
        )
        if result.status is None:
            self._submit_tokens(request, result.token_ids)
        else:
            request.prompt_tokens = len(result.token_ids)
            accept(request)
            self._shared.end(request, result.status)

    def _submit_tokens(self, request: ServerRequest, token_ids: "array[int]") -> None:
        params = request.params
        salt = self._shared.cache_secret + self._shared.settings.cache_salt(params.tenant)
        core_request = request.new_request(len(token_ids))
        core_request.encoder_spans = tuple(
            range(at, at + size) for at, size, _ in params.encoder_spans
        )
        core_request.extra_tokens = extra_tokens(params)
        core_request.hash_blocks = partial(_hash_blocks, token_ids, salt, params.encoder_spans)
        if params.resume:
            core_request.output, core_request.weights = (
                params.resume.token_ids,
                params.resume.weights,
            )
        self.submit(request, core_request)

    def submit(self, request: ServerRequest, core_request: Request) -> None:
        self.core.submit(core_request, monotonic())
        if core_request.outcome in (None, Outcome.FINISHED):
            accept(request)
        else:
            request.loose_text = ""  # a refused resume gets its text when it is next accepted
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
        self._shared.observer.planned(self, plan)
        for worker, orders in plan.orders.items():
            worker.payload.send_orders(orders)
        output_processor.tokens(plan.advanced, self._shared.end)
        for core_request, piece in plan.relayed:
            output_processor.reply(core_request.payload, piece, self._shared.end)
        for core_request in plan.ended:
            request: ServerRequest = core_request.payload
            core_request.payload = core_request.hash_blocks = (
                None  # leaves no cycle for the collector
            )
            if request.status is None:
                self._shared.end(request, _status(core_request, request))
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


def accept(request: ServerRequest) -> None:
    if not request.accepted:
        request.accepted = True
        request.outbox.touch(request)


def timer_delay_s(at_s: float) -> float:
    """uvloop rounds to milliseconds, and a timer that fired early would spin."""
    return max(at_s - monotonic(), 0.0) + 0.001


def _hash_blocks(
    token_ids: "array[int]", salt: str, spans: tuple[tuple[int, int, bytes], ...], block_tokens: int
) -> "array[int]":
    return block_hashes(token_ids, block_tokens, salt, spans)


def _status(core_request: Request, request: ServerRequest) -> Status:
    assert core_request.outcome is not None
    if core_request.outcome is Outcome.FINISHED:
        # A stop token has already ended the request, but a self-paced worker need not report one.
        full = core_request.prompt_tokens + request.output_tokens >= core_request.limit
        return LENGTH if full else STOP
    if core_request.outcome is Outcome.OVERLOADED:
        return overloaded(core_request.detail)
    quotes = core_request.outcome is Outcome.INVALID  # a server's own words may
    return Status(_CODES[core_request.outcome], core_request.detail, quotes_prompt=quotes)
