"""Passes each plan and each ended request on to the metrics, traces, history and log."""

import asyncio
import logging
from functools import partial
from time import monotonic

from baton.telemetry.tracing import TraceIds, Tracing
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.errors import Status
from scheduler_svc.server.observability import spans, tiers
from scheduler_svc.server.observability.activity import Activity
from scheduler_svc.server.observability.history import History
from scheduler_svc.server.observability.metrics import catalog
from scheduler_svc.server.observability.metrics.counters import Counters
from scheduler_svc.server.observability.pinned import PinnedLogger
from scheduler_svc.server.observability.recorder import TraceRecorder
from scheduler_svc.server.observability.request_log import RequestLogger
from scheduler_svc.server.observability.snapshot import Victim, snapshot_of
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.request import ServerRequest

log = logging.getLogger(__name__)

_LAG_PROBE_S = 0.1
_TICK_S = 1.0


class StatsObserver:
    def __init__(self, tracing: Tracing, recorder: TraceRecorder | None) -> None:
        self.history = History()
        self.counters = Counters()
        self._tracing = tracing
        self._recorder = recorder
        self._logger = RequestLogger()
        self._pinned = PinnedLogger()
        self._activities: dict[Model, Activity] = {}

    def begin(self, traceparent: str, tracestate: str) -> TraceIds:
        return self._tracing.begin(spans.ROOT, traceparent, tracestate)

    def ended(self, request: ServerRequest, status: Status, last_wait: str) -> None:
        if status.rate_limits:
            self.counters.rate_limited(request.params)
            if request.params.batch_id:
                return  # that is how a batch is paced, and the line will be sent again
        victims = self.history.victims_of(request.trace)
        session_id = self.history.session_of(request)
        snapshot = snapshot_of(request, monotonic(), session_id, last_wait, victims)
        self.history.add(snapshot)
        self._logger.write(snapshot)
        if not status.rate_limits:
            model = request.model.name if request.model else None
            self.counters.ended(model, snapshot, request.accepted)
        if request.model:
            self.activity(request.model).ended(snapshot)
            self._count_prompt(request.model, request)
        if request.trace.sampled:
            self._tracing.export(partial(spans.build, snapshot, spans.request_attributes(request)))
        if self._recorder:
            self._recorder.record(request, status)

    def planned(self, model: Model, plan: Plan, now_s: float) -> None:
        activity = self.activity(model)
        activity.planned(plan)
        self.counters.planned(model.name, plan)
        for began in plan.began:
            ttft_ms = None  # a resumed answer had its first token from another call
            timed = began.payload.params.resume is None and not began.whole
            if began.first_token_s is not None and timed:
                ttft_ms = (began.first_token_s - began.arrival_s) * 1000
            activity.began(began, ttft_ms, now_s)
            self.counters.began(model.name, began, ttft_ms)
            if began.owner or (began.attempt and began.attempt.worker.stepped):
                self._count_prompt(model, began.payload)
        for core_request, how in plan.preempted:
            victim = Victim(now_s, core_request.ref(), how)
            activity.victims.append(victim)
            self.history.add_victim(victim)

    def _count_prompt(self, model: Model, request: ServerRequest) -> None:
        """Once, when its figures are known. A server may give them only at the answer's end."""
        core_request = request.core_request
        if core_request and core_request.first_token_s is not None and not request.prompt_counted:
            request.prompt_counted = True
            reused = tiers.reused_by(core_request)
            self.counters.prompt(model.name, core_request, reused)
            self.activity(model).prompt(reused)

    def activity(self, model: Model) -> Activity:
        if (activity := self._activities.get(model)) is None:
            activity = self._activities[model] = Activity(model, monotonic())
        return activity

    async def watch(self, manager: RequestManager, access: Access) -> None:
        """Measures the loop's lag, and keeps up what changes with time alone."""
        while True:
            try:
                self._tick(manager, access)
            except Exception:  # a view is not worth the scheduler, nor the other views
                log.exception("could not update the metrics")
            next_tick_s = monotonic() + _TICK_S
            while (now_s := monotonic()) < next_tick_s:
                await asyncio.sleep(_LAG_PROBE_S)
                lag_s = max(0.0, monotonic() - now_s - _LAG_PROBE_S)
                self.counters.observe(catalog.LOOP_LAG, (), lag_s)

    def _tick(self, manager: RequestManager, access: Access) -> None:
        core = manager.core_settings
        tenants = ["", *core.tenants, *sorted(access.keyring.tenants)]
        self.counters.labels.reserve([0, *core.priorities], tenants)
        self.counters.keep_models({model.name for model in manager.models})
        self._activities = {model: self.activity(model) for model in manager.models}
        for activity in self._activities.values():
            activity.tick(monotonic())
        self._logger.tick()
        self._pinned.tick(manager.models, monotonic())
