"""One placement of a request, and all that the scheduler is told of it."""

import json
import time

from baton.adapter.attempts.reports import ReportBatcher
from baton.adapter.dialects.base import RequestContext
from baton.adapter.http.silence import SilenceTimer
from baton.adapter.http.sse import Json
from baton.net.protocol import INT32_MAX
from baton.telemetry.tracing import Attributes, Span, Tracing
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb

_SPAN = "worker.attempt"


class Attempt:
    def __init__(self, place: pb.Place, reports: ReportBatcher, tracing: Tracing) -> None:
        self.place = place
        self.kv_transfer: Json = {}
        self.pulling = False  # the scheduler waits for PULLED or PULL_FAILED
        self.has_output = False
        self.tag = ""  # by which the plug-in can evict it
        self.silence = SilenceTimer()
        self._output_tokens = 0
        self._knows_cached = False
        self._reports = reports
        self._tracing = tracing
        self.start_s = time.monotonic()
        parent = (place.traceparent, place.tracestate)
        self._trace = tracing.begin(_SPAN, *parent) if place.traceparent else None
        if self._trace and not self._trace.sampled:
            self._trace = None
        # For the server, whose spans go below this attempt's if there is one.
        self.traceparent = self._trace.traceparent if self._trace else place.traceparent
        self.trace_context = (self.traceparent, place.tracestate)

    @property
    def context(self) -> RequestContext:
        return RequestContext(self.place.cache_salt, self.place.any_seed, self.cached)

    def cached(self, tokens: object) -> None:
        """Takes the server's first word. A decode server would count the KV that it pulled."""
        if type(tokens) is not int or self._knows_cached or self.place.awaits_pull:
            return
        self._knows_cached = True
        # A resumed answer is part of the server's prompt, and a passthrough's length is a guess.
        most = INT32_MAX if self.place.HasField("passthrough") else self.place.prompt_tokens
        if tokens > 0:
            self._reports.cached(self.place.attempt, min(tokens, most))

    def take_ticket(self, ticket: bytes) -> None:
        self.kv_transfer = dict(json.loads(ticket))

    def pulled(self) -> None:
        if self.pulling:
            self.pulling = False
            self.report(pb.Update(kind=pb.UPDATE_KIND_PULLED))
            self._reports.flush()  # as output must be in a later report

    def token(self, token_id: int, logprobs: common_pb2.Logprobs | None) -> None:
        self.pulled()
        self._reports.token(self.place.attempt, token_id, logprobs, first=not self.has_output)
        self.has_output = True
        self._output_tokens += 1

    def relay(
        self, reply: common_pb2.Reply, output_tokens: int = 0, prompt_tokens: int = 0
    ) -> None:
        self.pulled()
        self.has_output = True
        self._output_tokens = output_tokens
        self._reports.relay(self.place.attempt, reply, output_tokens, prompt_tokens)

    def report(self, update: pb.Update) -> None:
        update.attempt = self.place.attempt
        self._reports.update(update)

    def end(self, update: pb.Update, worker: str) -> None:
        if update.kind == pb.UPDATE_KIND_FINISHED:
            self.pulled()
        self.report(update)
        if self._trace is None:
            return
        attributes: Attributes = {
            "baton.worker": worker,
            "baton.attempt": f"{self.place.attempt:016x}",
            "baton.outcome": pb.UpdateKind.Name(update.kind).removeprefix("UPDATE_KIND_").lower(),
            "baton.sampled_tokens": self._output_tokens,
        }
        times = (self.start_s, time.monotonic())
        span = Span(_SPAN, self._trace, *times, attributes, error=update.error or None)
        self._tracing.export(lambda: [span])
