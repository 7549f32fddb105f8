"""Traces over OTLP, set up by the standard OTEL_* variables.

A request holds only its ids while it lives. Its spans are built once it has ended, on the thread
that exports them, so a slow or absent collector costs it nothing.
"""

import logging
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.errors import StartupError

log = logging.getLogger(__name__)

Attributes = Mapping[str, str | bool | int | float | Sequence[str]]

_MAX_HEADER_CHARS = 512  # what W3C asks a receiver to carry on
_SCOPE = InstrumentationScope("baton")
_PROPAGATOR = TraceContextTextMapPropagator()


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
        return self._replace(span_id=_random_id(64), parent_id=self.span_id)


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
            exporter = _exporter()
            self._sampler = TracerProvider(shutdown_on_exit=False).sampler
            self._sender = exporter and _Sender(exporter, _resource(service_name))
        except (ValueError, RuntimeError, OSError) as error:
            raise StartupError(f"cannot set up tracing from OTEL_* variables: {error}") from None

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

    def __init__(self, exporter: SpanExporter, resource: Resource) -> None:
        self._exporter = exporter
        self._resource = resource
        self._delay_s = _positive("OTEL_BSP_SCHEDULE_DELAY", 500) / 1000
        self._max_traces = _positive("OTEL_BSP_MAX_QUEUE_SIZE", 16_384)
        self._batch_spans = _positive("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)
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
                    self._exporter.export(self._next_batch())
                except Exception:
                    log.exception("could not export traces")
            self._dropping = False
        self._exporter.shutdown()

    def _next_batch(self) -> list[ReadableSpan]:
        offset_ns = time.time_ns() - time.monotonic_ns()
        spans: list[Span] = []
        while self._queue and len(spans) < self._batch_spans:
            spans += self._queue.popleft()()
        return [_readable(span, self._resource, offset_ns) for span in spans]


def _readable(span: Span, resource: Resource, offset_ns: int) -> ReadableSpan:
    def wall_ns(at_s: float) -> int:
        return int(at_s * 1e9) + offset_ns

    ids = span.ids
    failed = span.error is not None
    return ReadableSpan(
        name=span.name,
        context=_context(ids, ids.span_id),
        parent=_context(ids, ids.parent_id, span.is_server) if ids.parent_id else None,
        resource=resource,
        attributes=span.attributes,
        events=[Event(name, attributes, wall_ns(at_s)) for at_s, name, attributes in span.events],
        links=[trace.Link(_context(to, to.span_id), attributes) for to, attributes in span.links],
        kind=trace.SpanKind.SERVER if span.is_server else trace.SpanKind.INTERNAL,
        status=trace.Status(trace.StatusCode.ERROR, span.error) if failed else trace.Status(),
        start_time=wall_ns(span.start_s),
        end_time=wall_ns(span.end_s),
        instrumentation_scope=_SCOPE,
    )


def _context(ids: TraceIds, span_id: int, is_remote: bool = False) -> trace.SpanContext:
    flags = trace.TraceFlags(int(ids.sampled))
    return trace.SpanContext(ids.trace_id, span_id, is_remote, flags, ids.tracestate)


def _random_id(bits: int) -> int:
    return random.getrandbits(bits) or 1


def _resource(service_name: str) -> Resource:
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: service_name}))
    return resource


def _exporter() -> SpanExporter | None:
    endpoint = _otlp_variable("ENDPOINT")
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not endpoint or disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    address = urlsplit(endpoint)
    looks_like_http = address.port == 4318 or address.path.endswith("/v1/traces")
    protocol = _otlp_variable("PROTOCOL") or ("http/protobuf" if looks_like_http else "grpc")
    # Imported here because each takes a while, and at most one is needed.
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")


def _otlp_variable(name: str) -> str:
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return (for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()


def _positive(name: str, default: int) -> int:
    value = os.environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)
