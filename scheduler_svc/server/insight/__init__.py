"""Views of what the scheduler did. Nothing here changes a decision."""

from functools import partial

from baton.tracing import TraceIds, Tracing
from scheduler_svc.core.messages import Plan
from scheduler_svc.server import spans
from scheduler_svc.server.errors import Ending
from scheduler_svc.server.job import Job
from scheduler_svc.server.model import Model
from scheduler_svc.server.recorder import Recorder


class Insight:
    """The server's `Witness`."""

    def __init__(self, tracing: Tracing, recorder: Recorder | None) -> None:
        self._tracing = tracing
        self._recorder = recorder

    def begin(self, traceparent: str, tracestate: str) -> TraceIds:
        return self._tracing.begin(spans.ROOT, traceparent, tracestate)

    def ended(self, job: Job, ending: Ending, last_wait: str) -> None:
        if job.trace.sampled:
            self._tracing.export(partial(spans.build, spans.story(job, ending, last_wait)))
        if self._recorder:
            self._recorder.record(job, ending)

    def planned(self, model: Model, plan: Plan) -> None:
        pass
