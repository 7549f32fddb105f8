"""Traces over OTLP, set up by the standard OTEL_* variables.

A request holds only its ids while it lives. Its spans are built once it has ended, on the thread
that exports them, so a slow or absent collector costs it nothing.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.telemetry.exporters import SCOPE, create_exporter, create_resource, env_int

log = logging.getLogger(__name__)

Value = str | bool | int | float | Sequence[str]
Attributes = Mapping[str, Value]

_MAX_HEADER_CHARS = 512  # what W3C asks a receiver to carry on
_PROPAGATOR = TraceContextTextMapPropagator()
# Its own, because an engine that seeds the shared one would give every worker the same ids.
_RANDOM = random.Random()
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
_UNSET = trace.Status()


class TraceIds(NamedTuple):
    """Names a span, and the span that it is a child of."""

    trace_id: int
    span_id: int
    parent_id: int
    sampled: bool
    tracestate: trace.TraceState | None = None
    forwarded: str | None = None  # the caller's traceparent, in a process that exports nothing

    @property
    def trace_hex(self) -> str:
        return f"{self.trace_id:032x}"

    @property
    def traceparent(self) -> str:
        """For the next hop. A process that exports nothing leaves the caller's as it was."""
        if self.forwarded is not None:
            return self.forwarded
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
        # The library would log every malformed header that a caller sends.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        self._processor: BatchSpanProcessor | None = None
        if exporter := create_exporter("traces"):
            resource = create_resource(service_name)
            self._sampler = TracerProvider(resource=resource, shutdown_on_exit=False).sampler
            max_traces = env_int("OTEL_BSP_MAX_QUEUE_SIZE", 16_384)
            batch_size = env_int("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)
            self._processor = BatchSpanProcessor(
                _BuildingExporter(exporter, resource, batch_size),
                max_queue_size=max_traces,
                schedule_delay_millis=env_int("OTEL_BSP_SCHEDULE_DELAY", 500),
                max_export_batch_size=min(batch_size, max_traces),
                export_timeout_millis=30_000,  # which the SDK checks and then does not use
            )

    def begin(self, name: str, traceparent: str = "", tracestate: str = "") -> TraceIds:
        """Ids for a new span. A malformed `traceparent` starts a new trace, as W3C says."""
        context = Context()
        if 0 < len(traceparent) <= _MAX_HEADER_CHARS:
            state = tracestate if len(tracestate) <= _MAX_HEADER_CHARS else ""
            context = _PROPAGATOR.extract({"traceparent": traceparent, "tracestate": state})
        parent = trace.get_current_span(context).get_span_context()
        ids = (parent.trace_id or _random_id(128), _random_id(64), parent.span_id)
        if self._processor is None:
            forwarded = f"00-{ids[0]:032x}-{parent.span_id:016x}-{parent.trace_flags:02x}"
            return TraceIds(
                *ids, False, parent.trace_state or None, forwarded if parent.is_valid else ""
            )
        decision = self._sampler.should_sample(context, ids[0], name).decision
        return TraceIds(*ids, decision is Decision.RECORD_AND_SAMPLE, parent.trace_state or None)

    def export(self, build: Callable[[], Iterable[Span]]) -> None:
        """Returns at once. `build` is called later, on another thread, or dropped."""
        if self._processor:
            self._processor.on_end(_PendingSpans(build))

    def close(self, timeout_s: float) -> None:
        """Sends what is left, but blocks no longer than this. The SDK alone would for 30 s."""
        if self._processor:
            closing = threading.Thread(target=self._processor.shutdown, daemon=True)
            closing.start()
            closing.join(timeout_s)
            if closing.is_alive():
                log.warning("the collector did not take the last traces within %g s", timeout_s)


class _PendingSpans(ReadableSpan):
    """Takes one place in the SDK's queue, so a full queue drops whole traces and none in part."""

    _CONTEXT = trace.SpanContext(1, 1, is_remote=False, trace_flags=_SAMPLED)

    def __init__(self, build: Callable[[], Iterable[Span]]) -> None:
        super().__init__("", self._CONTEXT, resource=Resource.get_empty())
        self.build = build


class _BuildingExporter(SpanExporter):
    """Builds the pending spans on the SDK's thread, and hands them to the real exporter."""

    def __init__(self, exporter: SpanExporter, resource: Resource, batch_spans: int) -> None:
        self._exporter = exporter
        self._resource = resource
        self._batch_spans = batch_spans

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        offset_ns = time.time_ns() - time.monotonic_ns()
        batch: list[ReadableSpan] = []
        for pending in spans:
            assert isinstance(pending, _PendingSpans)
            if len(batch) >= self._batch_spans:
                self._exporter.export(batch)
                batch = []
            batch += (_to_sdk(span, self._resource, offset_ns) for span in pending.build())
        return self._exporter.export(batch)

    def shutdown(self) -> None:
        self._exporter.shutdown()


def _to_sdk(span: Span, resource: Resource, offset_ns: int) -> ReadableSpan:
    ids, error = span.ids, span.error
    return ReadableSpan(
        span.name,
        context=_context(ids, ids.span_id),
        parent=_context(ids, ids.parent_id) if ids.parent_id else None,
        resource=resource,
        instrumentation_scope=SCOPE,
        kind=trace.SpanKind.SERVER if span.is_server else trace.SpanKind.INTERNAL,
        start_time=int(span.start_s * 1e9) + offset_ns,
        end_time=int(span.end_s * 1e9) + offset_ns,
        status=_UNSET if error is None else trace.Status(trace.StatusCode.ERROR, _utf8(error)),
        attributes=_encodable(span.attributes),
        events=[
            Event(name, _encodable(attributes), int(at_s * 1e9) + offset_ns)
            for at_s, name, attributes in span.events
        ],
        links=[trace.Link(_context(to, to.span_id), _encodable(on)) for to, on in span.links],
    )


def _context(ids: TraceIds, span_id: int) -> trace.SpanContext:
    return trace.SpanContext(ids.trace_id, span_id, False, _SAMPLED, ids.tracestate)


def _encodable(attributes: Attributes) -> Attributes:
    """OTLP has no integer past 63 bits, which a seed may be."""
    return {
        name: _utf8(str(value))
        if isinstance(value, str) or (isinstance(value, int) and value >= 2**63)
        else value
        for name, value in attributes.items()
    }


def _utf8(text: str) -> str:
    """Protobuf refuses the lone surrogates that JSON and file names can bring."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _random_id(bits: int) -> int:
    return _RANDOM.getrandbits(bits) or 1
