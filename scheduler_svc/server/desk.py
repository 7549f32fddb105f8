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
from scheduler_svc.server import checks, limits, validation
from scheduler_svc.server.access import Access, Standing
from scheduler_svc.server.errors import (
    STOPPING,
    TIMED_OUT,
    Ending,
    Refusal,
    invalid,
    overloaded,
    refusal,
)
from scheduler_svc.server.job import UNLIMITED, Job
from scheduler_svc.server.lobby import Lobby
from scheduler_svc.server.model import Model, Shared, accept, timer_delay_s
from scheduler_svc.server.outbox import Outbox
from scheduler_svc.server.registry import Registry
from scheduler_svc.server.settings import ServerSettings
from scheduler_svc.server.vocabulary import Vocabulary
from scheduler_svc.server.witness import Witness

_REPLACED = Ending(StatusCode.ABORTED, "another call resumed this request")
_NEW_TOKENS = Ending(StatusCode.UNAVAILABLE, "the model's tokenizer changed; send it again")


class Desk:
    def __init__(
        self,
        settings: ServerSettings,
        core: CoreSettings,
        access: Access,
        witness: Witness,
        crash: Callable[[Exception], None],
    ) -> None:
        # Ids that count from the time never repeat, even across schedulers.
        attempt_ids, secret = count(time_ns()), settings.cache_secret or ""
        self._shared = Shared(core, attempt_ids, self.end, crash, witness, secret)
        self.models = Registry(settings.models, self._shared)
        self.access = access
        self.strays = Lobby(core, self.end)  # requests for models that no worker has named yet
        self.stopping = False
        self.core_settings = core
        self._settings = settings
        self.witness = witness
        self._live: dict[tuple[str, str], Job] = {}
        self._loop = asyncio.get_running_loop()

    def start(
        self, outbox: Outbox, start: scheduler_pb2.Start, key: str, call_trace: tuple[str, str]
    ) -> None:
        """The request's end, a refusal too, arrives in the outbox."""
        parent = (start.traceparent, start.tracestate) if start.traceparent else call_trace
        trace, arrival_s = self.witness.begin(*parent), monotonic()
        job = Job(start.handle, outbox, trace, arrival_s, validation.salvage(start.request))
        job.credit = start.credit_tokens or UNLIMITED
        outbox.jobs[job.handle] = job
        try:
            request = start.request
            standing = self._standing(job, key, request)
            job.ask.tenant, job.ask.priority = standing
            self._check_room(outbox)
            checks.number("timeout_ms", start.timeout_ms, 0, limits.MAX_DURATION_MS)
            job.ask, job.prompt = validation.parse(request, *standing)
            job.deadline_s = arrival_s + start.timeout_ms / 1000 if start.timeout_ms else inf
            job.output_tokens = len(job.ask.resume.token_ids) if job.ask.resume else 0
            self._register(job)
            self._route(job)
        except Refusal as refused:
            self.end(job, refused.ending)
        else:
            self._set_timer(job)

    def live(self) -> Iterable[Job]:
        own = (r for model in self.models for worker in model.core.workers for r in worker.own)
        return chain(self._live.values(), (request.payload for request in own))

    def count_live(self) -> int:
        workers = (worker for model in self.models for worker in model.core.workers)
        return len(self._live) + sum(len(worker.own) for worker in workers)

    def find(self, tenant: str, request_id: str) -> Job:
        """Raises Refusal."""
        checks.name("request_id", request_id, required=True)
        job = self._live.get((tenant, request_id))
        if job is None:
            raise refusal(StatusCode.NOT_FOUND, f"the tenant has no live request {request_id!r}")
        return job

    def set_priority(self, job: Job, priority: int) -> None:
        job.ask.priority = priority
        if job.lobby is not None:
            job.lobby.refile(job)
        if job.model and job.model.tokenizing:
            job.model.tokenizing.refile(job, self.core_settings.urgency(priority))
        if job.model and job.request:
            job.model.core.set_priority(job.request, job.ask.priority, monotonic())
            job.model.plan_soon()

    def end(self, job: Job, ending: Ending) -> None:
        """The only way for a request to end. Any later call for the same one does nothing."""
        if job.ending is not None:
            return
        job.ending, job.plain = ending, False
        watched = self._is_watched(job)
        last_wait = job.why_waiting() if watched and not ending.finish_reason else ""
        self._release(job, ending)
        if ending.finish_reason and job.voice:
            _append_text(job, job.voice.flush())
        if watched:
            self.witness.ended(job, ending, last_wait)
        job.prompt, job.voice, job.ask.encoder_spans = "", None, ()
        job.outbox.touch(job)

    def learn(self, model: Model, vocabulary: Vocabulary) -> None:
        """A worker is about to join: catches up on what its model's requests could not do yet."""
        known = model.vocabulary
        if known is None or not known.same_tokens(vocabulary):
            for job in [job for job in self._live.values() if job.model is model]:
                if known is not None:
                    self.end(job, _NEW_TOKENS)
                elif job.request and isinstance(job.prompt, array):
                    self._try(job, partial(vocabulary.check, job.ask, job.prompt))
        model.learn(vocabulary)
        self.route_strays()

    def route_strays(self) -> None:
        for job in list(self.strays):
            if self.models.knows(job.ask.model) or not job.ask.model:
                self.strays.remove(job)
                self._try(job, partial(self._route, job))
            self._set_timer(job)

    def reconfigure(self, core: CoreSettings) -> None:
        """Takes on new tenants, targets and queue limits."""
        self.core_settings = self._shared.settings = self.strays.settings = core
        for model in self.models:
            model.lobby.settings = core
            model.core.reconfigure(core, monotonic())
            model.plan_soon()

    def stop(self) -> None:
        self.stopping = True
        for job in list(self._live.values()):
            self.end(job, STOPPING)

    def _standing(self, job: Job, key: str, request: scheduler_pb2.GenerateRequest) -> Standing:
        """Raises Refusal. A request that is refused only for its priority still gets its tenant."""
        priority = request.priority if request.HasField("priority") else None
        try:
            return self.access.standing(key, request.tenant, priority)
        except Refusal:
            job.ask.tenant = self.access.standing(key, request.tenant).tenant
            raise

    def _check_room(self, outbox: Outbox) -> None:
        if self.stopping:
            raise Refusal(STOPPING)
        if len(outbox.jobs) > (most := limits.MAX_OPEN_REQUESTS):
            raise Refusal(overloaded(f"the call has {most:,} open requests, which is the limit"))

    def _register(self, job: Job) -> None:
        key = (job.ask.tenant, job.ask.request_id)
        if old := self._live.get(key):
            if job.ask.resume is None:
                message = f"request_id {key[1]!r} is live; pick another, or set resume"
                raise refusal(StatusCode.ALREADY_EXISTS, message)
            self.end(old, _REPLACED)
        self._live[key] = job

    def _route(self, job: Job) -> None:
        name = job.ask.model
        # After a restart, clients may be back before the workers that will name their model.
        may_be_early = not self.models or (name and job.ask.resume is not None)
        if may_be_early and not self.models.knows(name):
            self.strays.add(job, "no worker of its model has joined")
            accept(job)
        elif adapted := self.models.with_adapter(name):
            if not isinstance(job.prompt, validation.Passthrough):
                raise invalid(
                    f"{name!r} is an adapter of {adapted.name!r}, and needs a passthrough"
                )
            job.ask.adapter = name
            adapted.admit(job)
        else:
            self.models.find(name).admit(job)

    def _try(self, job: Job, step: Callable[[], None]) -> None:
        try:
            step()
        except Refusal as refused:
            self.end(job, refused.ending)

    def _release(self, job: Job, ending: Ending) -> None:
        key = (job.ask.tenant, job.ask.request_id)
        if self._live.get(key) is job:
            del self._live[key]
        if job.timer:
            job.timer.cancel()
            job.timer = None
        if job.lobby is not None:
            job.lobby.remove(job)
        if job.model and job.request and self._is_watched(job):
            job.model.withdraw(job.request, ending)

    def _is_watched(self, job: Job) -> bool:
        """Emptying a long queue takes seconds, and at a stop only a trace outlives the server."""
        return job.trace.sampled or not self.stopping

    def _next_timeout(self, job: Job) -> tuple[float, Ending]:
        soonest = (job.deadline_s, TIMED_OUT)
        limit_s = self._settings.queue_timeout_s
        started = job.output_tokens or (job.request is not None and job.request.started)
        if limit_s and not started and job.deadline_s == inf:
            message = f"the request did not start within the --queue-timeout-s of {limit_s:g}"
            soonest = (job.arrival_s + limit_s, TIMED_OUT._replace(message=message))
        give_up_s = job.arrival_s + self._settings.rejoin_wait_s
        if job.lobby is self.strays and self.models and give_up_s < soonest[0]:
            soonest = (give_up_s, self.models.not_found(job.ask.model))
        return soonest

    def _set_timer(self, job: Job) -> None:
        if job.timer:
            job.timer.cancel()
            job.timer = None
        if job.ending is None and (at_s := self._next_timeout(job)[0]) < inf:
            job.timer = self._loop.call_later(timer_delay_s(at_s), self._on_timer, job)

    def _on_timer(self, job: Job) -> None:
        at_s, ending = self._next_timeout(job)
        if at_s <= monotonic():
            self.end(job, ending)
        else:
            self._set_timer(job)


def _append_text(job: Job, text: str) -> None:
    if job.texts:
        job.texts[-1] += text
    else:
        job.loose_text += text
