"""Views of what the scheduler did. Nothing here changes a decision."""

import asyncio
import logging
from functools import partial
from time import monotonic

from baton.tracing import TraceIds, Tracing
from scheduler_svc.core.messages import Plan
from scheduler_svc.server.desk import Desk
from scheduler_svc.server.errors import Ending
from scheduler_svc.server.insight import metrics, spans
from scheduler_svc.server.insight.activity import Activity
from scheduler_svc.server.insight.history import History
from scheduler_svc.server.insight.journal import Journal
from scheduler_svc.server.insight.recorder import Recorder
from scheduler_svc.server.insight.story import Victim, story_of
from scheduler_svc.server.insight.tally import Tally
from scheduler_svc.server.job import Job
from scheduler_svc.server.model import Model

log = logging.getLogger(__name__)

_LAG_PROBE_S = 0.1
_TICK_S = 1.0


class Insight:
    """The server's `Witness`."""

    def __init__(self, tracing: Tracing, recorder: Recorder | None) -> None:
        self.history = History()
        self.tally = Tally()
        self._tracing = tracing
        self._recorder = recorder
        self._journal = Journal()
        self._activities: dict[Model, Activity] = {}

    def begin(self, traceparent: str, tracestate: str) -> TraceIds:
        return self._tracing.begin(spans.ROOT, traceparent, tracestate)

    def ended(self, job: Job, ending: Ending, last_wait: str) -> None:
        story = story_of(job, monotonic(), last_wait, self.history.victims_of(job.trace))
        self.history.add(story)
        self._journal.write(story)
        model = job.model.name if job.model else None
        flow = self.tally.flow(model, story.priority, story.tenant, claim=job.accepted)
        self.tally.ended(flow, story, ending.code)
        if job.model:
            self.activity(job.model).ended(story)
        if job.trace.sampled:
            self._tracing.export(partial(spans.build, story, spans.asked(job)))
        if self._recorder:
            self._recorder.record(job, ending)

    def planned(self, model: Model, plan: Plan) -> None:
        activity, now_s = self.activity(model), model.core.books.now_s
        activity.planned(plan)
        self.tally.planned(model.name, plan)
        for request in plan.began:
            ttft_ms = None  # a resumed answer had its first token from another call
            if request.first_token_s is not None and request.payload.ask.resume is None:
                ttft_ms = (request.first_token_s - request.arrival_s) * 1000
            activity.began(request, ttft_ms, now_s)
            self.tally.began(model.name, request, ttft_ms)
        for request, how in plan.preempted:
            victim = Victim(now_s, request.as_other(), how)
            activity.victims.append(victim)
            self.history.add_victim(victim)

    def activity(self, model: Model) -> Activity:
        if (activity := self._activities.get(model)) is None:
            activity = self._activities[model] = Activity(model.core, monotonic())
        return activity

    async def watch(self, desk: Desk) -> None:
        """Measures the loop's lag, and keeps up what changes with time alone."""
        while True:
            try:
                self._tick(desk)
            except Exception:  # a view is not worth the scheduler, nor the other views
                log.exception("could not update the metrics")
            next_tick_s = monotonic() + _TICK_S
            while (now_s := monotonic()) < next_tick_s:
                await asyncio.sleep(_LAG_PROBE_S)
                lag_s = max(0.0, monotonic() - now_s - _LAG_PROBE_S)
                self.tally.observe(metrics.LOOP_LAG, (), lag_s)

    def _tick(self, desk: Desk) -> None:
        core = desk.core_settings
        tenants = ["", *core.tenants, *sorted(desk.access.keyring.tenants)]
        self.tally.labels.reserve([0, *core.priorities], tenants)
        self.tally.keep_models({model.name for model in desk.models})
        self._activities = {model: self.activity(model) for model in desk.models}
        for activity in self._activities.values():
            activity.tick(monotonic())
        self._journal.tick()
