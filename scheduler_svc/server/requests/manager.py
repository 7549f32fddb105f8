"""Every live request of the server, from its arrival to its one end, whatever its model."""

import asyncio
from array import array
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, count
from math import inf
from time import monotonic, time_ns

from grpc import StatusCode

from baton.v1 import scheduler_pb2
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server import checks, limits
from scheduler_svc.server.auth.access import Access, Authorization
from scheduler_svc.server.errors import (
    STOPPING,
    TIMED_OUT,
    Refusal,
    Status,
    invalid,
    overloaded,
    refusal,
)
from scheduler_svc.server.requests.model import Model, Shared, accept, timer_delay_s
from scheduler_svc.server.requests.pending import PendingRequests
from scheduler_svc.server.requests.registry import ModelRegistry
from scheduler_svc.server.requests.request import UNLIMITED, ServerRequest
from scheduler_svc.server.requests.tracker import Observer
from scheduler_svc.server.requests.vocabulary import Vocabulary
from scheduler_svc.server.rpc import validation
from scheduler_svc.server.rpc.responses import Outbox
from scheduler_svc.server.settings import ServerSettings

_REPLACED = Status(StatusCode.ABORTED, "another call resumed this request")
_NEW_TOKENS = Status(StatusCode.UNAVAILABLE, "the model's tokenizer changed; send it again")


class RequestManager:
    def __init__(
        self,
        settings: ServerSettings,
        core: CoreSettings,
        access: Access,
        observer: Observer,
        crash: Callable[[Exception], None],
    ) -> None:
        # Ids that count from the time never repeat, even across schedulers.
        attempt_ids, secret = count(time_ns()), settings.cache_secret or ""
        self._shared = Shared(core, attempt_ids, self.end, crash, observer, secret)
        self.models = ModelRegistry(settings.models, self._shared)
        self.access = access
        self.strays = PendingRequests(
            core, self.end
        )  # requests for models that no worker has named yet
        self.stopping = False
        self.core_settings = core
        self._settings = settings
        self.observer = observer
        self._live: dict[tuple[str, str], ServerRequest] = {}
        self._loop = asyncio.get_running_loop()

    def start(
        self, outbox: Outbox, start: scheduler_pb2.Start, key: str, call_trace: tuple[str, str]
    ) -> None:
        """The request's end, a refusal too, arrives in the outbox."""
        parent = (start.traceparent, start.tracestate) if start.traceparent else call_trace
        trace, arrival_s = self.observer.begin(*parent), monotonic()
        request = ServerRequest(
            start.handle, outbox, trace, arrival_s, validation.salvage(start.request)
        )
        request.credit = start.credit_tokens or UNLIMITED
        outbox.requests[request.handle] = request
        try:
            message = start.request
            standing = self._standing(request, key, message)
            request.params.tenant, request.params.priority = standing
            self._check_room(outbox)
            checks.number("timeout_ms", start.timeout_ms, 0, limits.MAX_DURATION_MS)
            request.params, request.prompt = validation.parse(message, *standing)
            request.deadline_s = arrival_s + start.timeout_ms / 1000 if start.timeout_ms else inf
            request.output_tokens = (
                len(request.params.resume.token_ids) if request.params.resume else 0
            )
            self._register(request)
            self._route(request)
        except Refusal as refused:
            self.end(request, refused.status)
        else:
            self._set_timer(request)

    def live(self) -> Iterable[ServerRequest]:
        own = (r for model in self.models for worker in model.core.workers for r in worker.own)
        return chain(self._live.values(), (message.payload for message in own))

    def count_live(self) -> int:
        workers = (worker for model in self.models for worker in model.core.workers)
        return len(self._live) + sum(len(worker.own) for worker in workers)

    def find(self, tenant: str, request_id: str) -> ServerRequest:
        """Raises Refusal."""
        checks.name("request_id", request_id, required=True)
        request = self._live.get((tenant, request_id))
        if request is None:
            raise refusal(StatusCode.NOT_FOUND, f"the tenant has no live request {request_id!r}")
        return request

    def set_priority(self, request: ServerRequest, priority: int) -> None:
        request.params.priority = priority
        if request.pending is not None:
            request.pending.refile(request)
        if request.model and request.model.tokenizing:
            request.model.tokenizing.refile(request, self.core_settings.urgency(priority))
        if request.model and request.core_request:
            request.model.core.set_priority(
                request.core_request, request.params.priority, monotonic()
            )
            request.model.plan_soon()

    def end(self, request: ServerRequest, status: Status) -> None:
        """The only way for a request to end. Any later call for the same one does nothing."""
        if request.status is not None:
            return
        request.status, request.plain = status, False
        watched = self._is_watched(request)
        last_wait = request.why_waiting() if watched and not status.finish_reason else ""
        self._release(request, status)
        if status.finish_reason and request.detokenizer:
            _append_text(request, request.detokenizer.flush())
        if watched:
            self.observer.ended(request, status, last_wait)
        request.prompt, request.detokenizer, request.params.encoder_spans = "", None, ()
        request.outbox.touch(request)

    def learn(self, model: Model, vocabulary: Vocabulary) -> None:
        """A worker is about to join: catches up on what its model's requests could not do yet."""
        known = model.vocabulary
        if known is None or not known.same_tokens(vocabulary):
            for request in [request for request in self._live.values() if request.model is model]:
                if known is not None:
                    self.end(request, _NEW_TOKENS)
                elif request.core_request and isinstance(request.prompt, array):
                    self._try(request, partial(vocabulary.check, request.params, request.prompt))
        model.learn(vocabulary)
        self.route_strays()

    def route_strays(self) -> None:
        for request in list(self.strays):
            if self.models.knows(request.params.model) or not request.params.model:
                self.strays.remove(request)
                self._try(request, partial(self._route, request))
            self._set_timer(request)

    def reconfigure(self, core: CoreSettings) -> None:
        """Takes on new tenants, targets and queue limits."""
        self.core_settings = self._shared.settings = self.strays.settings = core
        for model in self.models:
            model.pending.settings = core
            model.core.reconfigure(core, monotonic())
            model.plan_soon()

    def stop(self) -> None:
        self.stopping = True
        for request in list(self._live.values()):
            self.end(request, STOPPING)

    def _standing(
        self, request: ServerRequest, key: str, message: scheduler_pb2.GenerateRequest
    ) -> Authorization:
        """Raises Refusal. A request that is refused only for its priority still gets its tenant."""
        priority = message.priority if message.HasField("priority") else None
        try:
            return self.access.authorize(key, message.tenant, priority)
        except Refusal:
            request.params.tenant = self.access.authorize(key, message.tenant).tenant
            raise

    def _check_room(self, outbox: Outbox) -> None:
        if self.stopping:
            raise Refusal(STOPPING)
        if len(outbox.requests) > (most := limits.MAX_OPEN_REQUESTS):
            raise Refusal(overloaded(f"the call has {most:,} open requests, which is the limit"))

    def _register(self, request: ServerRequest) -> None:
        key = (request.params.tenant, request.params.request_id)
        if old := self._live.get(key):
            if request.params.resume is None:
                message = f"request_id {key[1]!r} is live; pick another, or set resume"
                raise refusal(StatusCode.ALREADY_EXISTS, message)
            self.end(old, _REPLACED)
        self._live[key] = request

    def _route(self, request: ServerRequest) -> None:
        name = request.params.model
        # After a restart, clients may be back before the workers that will name their model.
        may_be_early = not self.models or (name and request.params.resume is not None)
        if may_be_early and not self.models.knows(name):
            self.strays.add(request, "no worker of its model has joined")
            accept(request)
        elif adapted := self.models.with_adapter(name):
            if not isinstance(request.prompt, validation.Passthrough):
                raise invalid(
                    f"{name!r} is an adapter of {adapted.name!r}, and needs a passthrough"
                )
            request.params.adapter = name
            adapted.admit(request)
        else:
            self.models.find(name).admit(request)

    def _try(self, request: ServerRequest, step: Callable[[], None]) -> None:
        try:
            step()
        except Refusal as refused:
            self.end(request, refused.status)

    def _release(self, request: ServerRequest, status: Status) -> None:
        key = (request.params.tenant, request.params.request_id)
        if self._live.get(key) is request:
            del self._live[key]
        if request.timer:
            request.timer.cancel()
            request.timer = None
        if request.pending is not None:
            request.pending.remove(request)
        if request.model and request.core_request and self._is_watched(request):
            request.model.withdraw(request.core_request, status)

    def _is_watched(self, request: ServerRequest) -> bool:
        """Emptying a long queue takes seconds, and at a stop only a trace outlives the server."""
        return request.trace.sampled or not self.stopping

    def _next_timeout(self, request: ServerRequest) -> tuple[float, Status]:
        soonest = (request.deadline_s, TIMED_OUT)
        limit_s = self._settings.queue_timeout_s
        started = request.output_tokens or (
            request.core_request is not None and request.core_request.started
        )
        if limit_s and not started and request.deadline_s == inf:
            message = f"the request did not start within the --queue-timeout-s of {limit_s:g}"
            soonest = (request.arrival_s + limit_s, TIMED_OUT._replace(message=message))
        give_up_s = request.arrival_s + self._settings.rejoin_wait_s
        if request.pending is self.strays and self.models and give_up_s < soonest[0]:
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


def _append_text(request: ServerRequest, text: str) -> None:
    if request.texts:
        request.texts[-1] += text
    else:
        request.loose_text += text
