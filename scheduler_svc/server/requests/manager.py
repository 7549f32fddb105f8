"""Every live request of the server: routes it to its model, times it out, and ends it once."""

import asyncio
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, count
from math import inf
from time import monotonic, time_ns
from typing import Protocol

from grpc import StatusCode

from baton.telemetry.tracing import TraceIds
from baton.text.cache import SegmentCache
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.server import checks
from scheduler_svc.server.errors import STOPPING, TIMED_OUT, Refusal, Status, invalid, refusal
from scheduler_svc.server.requests.cache_salts import CacheSalts
from scheduler_svc.server.requests.input_processor import InputProcessor
from scheduler_svc.server.requests.model import Model, timer_delay_s
from scheduler_svc.server.requests.params import Passthrough
from scheduler_svc.server.requests.pending import NO_WORKER, PendingRequests
from scheduler_svc.server.requests.rate_limiter import RateLimiter
from scheduler_svc.server.requests.registry import ModelRegistry
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.requests.vocabulary import Vocabulary
from scheduler_svc.server.settings import ServerSettings

_REPLACED = Status(StatusCode.ABORTED, "another call resumed this request")
_NEW_TOKENS = Status(StatusCode.UNAVAILABLE, "the model's tokenizer changed; send it again")
_OUTCOMES = {StatusCode.OK: Outcome.FINISHED, StatusCode.DEADLINE_EXCEEDED: Outcome.TIMED_OUT}


class Observer(Protocol):
    """Keeps traces and metrics. It is called on the loop that sends tokens, so must be quick."""

    def begin(self, traceparent: str, tracestate: str) -> TraceIds:
        """A request arrives."""

    def ended(self, request: ServerRequest, status: Status, last_wait: str) -> None:
        """Once for every request, refused ones too. `last_wait` says why it waited, if it did."""

    def planned(self, model: Model, plan: Plan, now_s: float) -> None:
        """Before the plan is executed."""


class RequestManager:
    def __init__(
        self,
        settings: ServerSettings,
        core_settings: CoreSettings,
        observer: Observer,
        execute_plan: Callable[["RequestManager", Model, Plan, float], None],
        crash: Callable[[Exception], None],
    ) -> None:
        self.core_settings = core_settings
        self.observer = observer
        self.stopping = False
        self.inputs: dict[Model, InputProcessor] = {}
        self.unrouted = PendingRequests(self.end)  # for models that no worker has named yet
        self.rate_limiter = RateLimiter(core_settings, self.end)
        self._settings = settings
        self._live: dict[tuple[str, str], ServerRequest] = {}  # by tenant and request id
        self._loop = asyncio.get_running_loop()
        attempt_ids = count(time_ns())  # from the time, so none repeats even across schedulers
        execute = partial(execute_plan, self)
        salts, segments = CacheSalts(settings.cache_secret or ""), SegmentCache()

        def new_model(name: str, aliases: tuple[str, ...]) -> Model:
            model = Model(name, aliases, self.core_settings, salts, attempt_ids, execute, crash)
            self.inputs[model] = InputProcessor(model, segments, self.end)
            return model

        self.models = ModelRegistry(settings.models, new_model)

    def add(self, request: ServerRequest) -> None:
        """Raises Refusal, with which the caller must `end` it."""
        key = request.key
        if old := self._live.get(key):
            # A batch's token must not end any request but its batch's.
            if request.params.resume is None or request.params.batch_id != old.params.batch_id:
                message = f"request_id {key[1]!r} is live; pick another, or set resume"
                raise refusal(StatusCode.ALREADY_EXISTS, message)
            self.cut_off(old, _REPLACED)
        if request.params.tenant in self.rate_limiter.accounts:
            self.rate_limiter.admit(request)
        self._live[key] = request
        self._route(request)
        self._set_timer(request)

    def end(self, request: ServerRequest, status: Status) -> None:
        """The only way for a request to end. Any later call for the same one does nothing."""
        if request.status is not None:
            return
        request.status, request.streaming = status, False
        # Emptying a long queue takes seconds, and at a stop only a trace outlives the server.
        worth_recording = request.trace.sampled or not self.stopping
        last_wait = request.why_waiting() if worth_recording and not status.finish_reason else ""
        key = request.key
        if self._live.get(key) is request:
            del self._live[key]
        self._set_timer(request)  # which only cancels it now
        if request.pending:
            self.pending(request.model).remove(request)
            if request.model:
                self.inputs[request.model].discard(request)
        if status.finish_reason:
            request.flush_text()
        if worth_recording:
            if request.model and request.core_request:
                outcome = _OUTCOMES.get(status.code, Outcome.CANCELLED)
                request.model.core.end(request.core_request, outcome, monotonic(), status.message)
                request.model.plan_soon()
            self.observer.ended(request, status, last_wait)
        if request.reply is not None and not request.reply.prompt_is_counted:
            request.bound_estimate()
        if request.charge:
            self.rate_limiter.ended(request, status)
        if request.stream is not None:
            request.stream.ended(request)
        request.prompt, request.detokenizer, request.params.encoder_spans = "", None, ()
        request.notify()

    def cut_off(self, request: ServerRequest, status: Status) -> None:
        """Like `end`, for a request whose client has lost its call, and may resume it."""
        if (charge := request.charge) is None or charge.was_cut_off:
            self.end(request, status)
            return
        charge.was_cut_off = True
        self.end(request, status)
        if request.key not in self._live:  # or it has been resumed already
            self.rate_limiter.keep_receipt(request, charge)

    def set_priority(self, request: ServerRequest, priority: int) -> None:
        request.params.priority = priority
        if request.pending:
            self.pending(request.model).reprioritize(request, self.core_settings)
        if model := request.model:
            self.inputs[model].reprioritize(request)
            if request.core_request:
                model.core.set_priority(request.core_request, priority, monotonic())
                model.plan_soon()

    def find(self, tenant: str, request_id: str) -> ServerRequest:
        """Raises Refusal."""
        checks.name("request_id", request_id, required=True)
        if request := self._live.get((tenant, request_id)):
            return request
        raise refusal(StatusCode.NOT_FOUND, f"the tenant has no live request {request_id!r}")

    def pending(self, model: Model | None) -> PendingRequests:
        return self.inputs[model].pending if model else self.unrouted

    def live(self) -> Iterable[ServerRequest]:
        workers = (worker for model in self.models for worker in model.core.workers)
        return chain(self._live.values(), (own.payload for each in workers for own in each.own))

    def count_live(self) -> int:
        workers = (worker for model in self.models for worker in model.core.workers)
        return len(self._live) + sum(len(worker.own) for worker in workers)

    def set_vocabulary(self, model: Model, vocabulary: Vocabulary) -> None:
        """Before a model's only worker joins: does what its requests could not do without one."""
        old, model.vocabulary = model.vocabulary, vocabulary
        if old is None or not old.same_tokens(vocabulary):
            for request in [each for each in self._live.values() if each.model is model]:
                if old is not None:
                    self.end(request, _NEW_TOKENS)
                elif request.core_request and isinstance(request.prompt, array):
                    self._try(request, partial(vocabulary.check, request.params, request.prompt))
            for request in self.pending(model):
                self.inputs[model].tokenize(request)
        self.retry_routing()

    def retry_routing(self) -> None:
        for request in list(self.unrouted):
            if self.models.knows(request.params.model) or not request.params.model:
                self.unrouted.remove(request)
                self._try(request, partial(self._route, request))
            self._set_timer(request)

    def forget_unused_models(self) -> None:
        for model in self.models.forget_unused(lambda model: bool(self.pending(model))):
            del self.inputs[model]

    def reconfigure(self, core_settings: CoreSettings) -> None:
        """Takes on new tenants, targets and limits."""
        self.core_settings = core_settings
        self.rate_limiter.reconfigure(core_settings)
        for model in self.models:
            model.settings = core_settings
            model.core.reconfigure(core_settings, monotonic())
            model.plan_soon()

    def stop(self) -> None:
        self.stopping = True
        for request in list(self._live.values()):
            self.end(request, STOPPING)

    def _route(self, request: ServerRequest) -> None:
        name = request.params.model
        # After a restart, clients may be back before the workers that will name their model.
        may_be_early = not self.models or (name and request.params.resume is not None)
        if may_be_early and not self.models.knows(name):
            self.unrouted.add(request, self.core_settings, NO_WORKER)
            request.accept()
            return
        if base := self.models.with_adapter(name):
            if not isinstance(request.prompt, Passthrough):
                raise invalid(f"{name!r} is an adapter of {base.name!r}, and needs a passthrough")
            request.params.adapter = name
        self.inputs[base or self.models.find(name)].add(request)

    def _try(self, request: ServerRequest, step: Callable[[], None]) -> None:
        try:
            step()
        except Refusal as refused:
            self.end(request, refused.status)

    def _next_timeout(self, request: ServerRequest) -> tuple[float, Status]:
        soonest = (request.deadline_s, TIMED_OUT)
        limit_s = self._settings.queue_timeout_s
        started = request.output_tokens or (request.core_request and request.core_request.started)
        if limit_s and not started and request.deadline_s == inf:
            message = f"the request did not start within the --queue-timeout-s of {limit_s:g}"
            soonest = (request.arrival_s + limit_s, TIMED_OUT._replace(message=message))
        give_up_s = request.arrival_s + self._settings.rejoin_wait_s
        if request.model is None and self.models and give_up_s < soonest[0]:
            soonest = (give_up_s, self.models.not_found(request.params.model))
        return soonest

    def _set_timer(self, request: ServerRequest) -> None:
        if request.timer:
            request.timer.cancel()
            request.timer = None
        if request.status is None and (at_s := self._next_timeout(request)[0]) < inf:
            request.timer = self._loop.call_later(timer_delay_s(at_s), self._on_timer, request)

    def _on_timer(self, request: ServerRequest) -> None:
        at_s, status = self._next_timeout(request)
        if at_s <= monotonic():
            self.end(request, status)
        else:
            self._set_timer(request)
