"""Traces over OTLP, set up by the standard OTEL_* variables.

A request holds only its ids while it lives. Its spans are built once it has ended, on the thread
that exports them, so a slow or absent collector costs it nothing.
"""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton import otlp
from baton.errors import StartupError

log = logging.getLogger(__name__)

Attributes = otlp.Attributes

_MAX_HEADER_CHARS = 512  # what W3C asks a receiver to carry on
_PROPAGATOR = TraceContextTextMapPropagator()
# Its own, because an engine that seeds the shared one would give every worker the same ids.
_RANDOM = random.Random()


class TraceIds(NamedTuple):
    """Names a span, and the span that it is a child of."""

    trace_id: int
    span_id: int
    parent_id: int
    sampled: bool
    tracestate: trace.TraceState | None = None

    @property
    def trace_hex(self) -> str:
        return f"{self.trace_id:032x}"

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.sampled:02x}"

    def child(self) -> "TraceIds":
        return TraceIds(self.trace_id, _random_id(64), self.span_id, self.sampled, self.tracestate)


class Span(NamedTuple):
    """Times are on the clock of `time.monotonic`."""

    name: str
    ids: TraceIds
    start_s: float
    end_s: float
    attributes: Attributes
    events: Sequence[tuple[float, str, Attributes]] = ()
    links: Sequence[tuple[TraceIds, Attributes]] = ()
    error: str | None = None
    is_server: bool = False


class Tracing:
    def __init__(self, service_name: str) -> None:
        """Raises StartupError for OTEL_* variables that cannot be used."""
        # The library would log every malformed header that a caller sends.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        try:
            exporter = otlp.Exporter.if_configured("traces")
            self._sampler = TracerProvider(shutdown_on_exit=False).sampler
            self._sender = exporter and _Sender(exporter, service_name)
        except (ValueError, RuntimeError, OSError) as error:
            raise StartupError(f"cannot set up tracing from OTEL_* variables: {error}") from None

    @property
    def exports(self) -> bool:
        return self._sender is not None

    def begin(self, name: str, traceparent: str = "", tracestate: str = "") -> TraceIds:
        """Ids for a new span. A malformed `traceparent` starts a new trace, as W3C says."""
        context = Context()
        if 0 < len(traceparent) <= _MAX_HEADER_CHARS:
            state = tracestate if len(tracestate) <= _MAX_HEADER_CHARS else ""
            context = _PROPAGATOR.extract({"traceparent": traceparent, "tracestate": state})
        parent = trace.get_current_span(context).get_span_context()
        trace_id = parent.trace_id or _random_id(128)
        sampled = (
            self._sender is not None
            and self._sampler.should_sample(context, trace_id, name).decision
            is Decision.RECORD_AND_SAMPLE
        )
        state_kept = parent.trace_state if sampled and parent.trace_state else None
        return TraceIds(trace_id, _random_id(64), parent.span_id, sampled, state_kept)

    def export(self, build: Callable[[], Iterable[Span]]) -> None:
        """Returns at once. `build` is called later, on another thread, or dropped."""
        if self._sender:
            self._sender.put(build)

    def close(self, timeout_s: float) -> None:
        """Sends what is left, but blocks no longer than this."""
        if self._sender:
            self._sender.close(timeout_s)


class _Sender:
    """Unlike the SDK's batch processor, it queues whole traces, so a burst leaves none in part."""

    def __init__(self, exporter: otlp.Exporter, service_name: str) -> None:
        self._exporter = exporter
        self._resource = otlp.resource(service_name)
        self._delay_s = otlp.positive("OTEL_BSP_SCHEDULE_DELAY", 500) / 1000
        self._max_traces = otlp.positive("OTEL_BSP_MAX_QUEUE_SIZE", 16_384)
        self._batch_spans = otlp.positive("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)
        self._queue: deque[Callable[[], Iterable[Span]]] = deque()
        self._dropping = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="baton-tracing", daemon=True)
        self._thread.start()

    def put(self, build: Callable[[], Iterable[Span]]) -> None:
        if len(self._queue) < self._max_traces:
            self._queue.append(build)
        elif not self._dropping:
            self._dropping = True
            log.warning("dropping traces: %d wait for the collector", self._max_traces)

    def close(self, timeout_s: float) -> None:
        self._closing.set()
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            log.warning("the collector did not take the last traces within %g s", timeout_s)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(self._delay_s)
            while self._queue:
                try:
                    self._exporter.send(self._next_batch(), self._closing)
                except Exception:
                    log.exception("could not export traces")
            self._dropping = False

    def _next_batch(self) -> ExportTraceServiceRequest:
        offset_ns = time.time_ns() - time.monotonic_ns()
        request = ExportTraceServiceRequest()
        group = request.resource_spans.add(resource=self._resource)
        scope = group.scope_spans.add(scope={"name": "baton"})
        while self._queue and len(scope.spans) < self._batch_spans:
            for span in self._queue.popleft()():
                _encode(span, scope.spans.add(), offset_ns)
        return request


def _encode(span: Span, message: trace_pb2.Span, offset_ns: int) -> None:
    ids = span.ids
    message.name = span.name
    message.trace_id = ids.trace_id.to_bytes(16)
    message.span_id = ids.span_id.to_bytes(8)
    message.kind = message.SPAN_KIND_SERVER if span.is_server else message.SPAN_KIND_INTERNAL
    message.start_time_unix_nano = int(span.start_s * 1e9) + offset_ns
    message.end_time_unix_nano = int(span.end_s * 1e9) + offset_ns
    message.attributes.extend(otlp.pairs(span.attributes))
    if ids.parent_id:
        message.parent_span_id = ids.parent_id.to_bytes(8)
    if ids.tracestate:
        message.trace_state = ids.tracestate.to_header()
    if span.error is not None:
        message.status.code = trace_pb2.Status.STATUS_CODE_ERROR
        message.status.message = otlp.utf8(span.error)
    for at_s, name, attributes in span.events:
        at_ns = int(at_s * 1e9) + offset_ns
        message.events.add(name=name, time_unix_nano=at_ns, attributes=otlp.pairs(attributes))
    for to, attributes in span.links:
        message.links.add(
            trace_id=to.trace_id.to_bytes(16),
            span_id=to.span_id.to_bytes(8),
            attributes=otlp.pairs(attributes),
        )


def _random_id(bits: int) -> int:
    return _RANDOM.getrandbits(bits) or 1
