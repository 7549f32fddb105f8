"""A real OTLP collector on loopback, over gRPC or HTTP.

with Collector() as collector:
    ...  # start Baton with collector.env
    trace = collector.wait_for(trace_id)
    assert trace.names == ["baton.queue", "baton.prefill", "baton.decode"]
"""

import gzip
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service_grpc


@dataclass
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start_ns: int
    end_ns: int
    attributes: dict
    events: list[tuple[str, dict]]
    links: list[tuple[str, str, dict]]  # trace id, span id, attributes
    error: str | None
    resource: dict
    trace_state: str

    @property
    def service(self) -> str:
        return self.resource["service.name"]


@dataclass
class Trace:
    root: Span
    children: list[Span]  # in order of time
    spans: list[Span]  # all of them

    @property
    def names(self) -> list[str]:
        return [span.name for span in self.children]

    @property
    def steps(self) -> list[tuple[str, str | None]]:
        """The children's names and workers, with waits in a row as one."""
        pairs = ((span.name, span.attributes.get("baton.worker")) for span in self.children)
        return [pair for pair, _ in groupby(pairs)]

    def below(self, parent: Span) -> "Trace":
        return _trace(parent, self.spans)

    def only(self, name) -> Span:
        (span,) = (span for span in self.children if span.name == name)
        return span

    def assert_tiled(self):
        """The children cover the root's time, with no gap and no overlap."""
        starts = [span.start_ns for span in self.children]
        ends = [span.end_ns for span in self.children]
        assert [*starts, self.root.end_ns] == [self.root.start_ns, *ends]
        assert all(start <= end for start, end in zip(starts, ends, strict=True))


class Collector:
    def __init__(self, protocol="grpc"):
        self.spans: dict[str, list[Span]] = defaultdict(list)  # by trace id
        self.metrics = {}  # the latest of each, by name
        self.headers = {}  # of the latest export
        self.answering = threading.Event()  # clear it, and exports hang
        self.answering.set()
        self.called = threading.Event()
        self._arrived = threading.Condition()
        port, self._stop = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "10",
        }

    def wait_for(self, trace_id, timeout_s=30) -> Trace:
        """The trace of one request. Its spans arrive together."""
        with self._arrived:
            assert self._arrived.wait_for(lambda: trace_id in self.spans, timeout_s), "no trace"
            spans = self.spans[trace_id]
        ids = {span.span_id for span in spans}
        (root,) = (span for span in spans if span.parent_id not in ids)
        return _trace(root, spans)

    def wait_until(self, condition, timeout_s=60):
        """The first true value of `condition()`, which is asked whenever something arrives."""
        with self._arrived:
            value = self._arrived.wait_for(condition, timeout_s)
        assert value, "it did not arrive"
        return value

    def export_metrics(self, request, context=None):
        with self._arrived:
            for group in request.resource_metrics:
                self.metrics |= {m.name: m for scope in group.scope_metrics for m in scope.metrics}
            self._arrived.notify_all()
        return metrics_service.ExportMetricsServiceResponse()

    def Export(self, request, context=None):
        if context:
            self.headers = dict(context.invocation_metadata())
        self.called.set()
        self.answering.wait()
        with self._arrived:
            for group in request.resource_spans:
                for scope in group.scope_spans:
                    for span in scope.spans:
                        self.spans[span.trace_id.hex()].append(_span(span, group.resource))
            self._arrived.notify_all()
        return service.ExportTraceServiceResponse()

    def close(self):
        self.answering.set()
        self._stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _serve_grpc(self):
        server = grpc.server(ThreadPoolExecutor(2))
        service_grpc.add_TraceServiceServicer_to_server(self, server)
        metrics = SimpleNamespace(Export=self.export_metrics)
        metrics_grpc.add_MetricsServiceServicer_to_server(metrics, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        return port, lambda: server.stop(None).wait()

    def _serve_http(self):
        collector = self
        routes = {
            "/v1/traces": (self.Export, service.ExportTraceServiceRequest),
            "/v1/metrics": (self.export_metrics, metrics_service.ExportMetricsServiceRequest),
        }

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers["Content-Encoding"] == "gzip":
                    body = gzip.decompress(body)
                collector.headers = {name.lower(): text for name, text in self.headers.items()}
                if self.path in routes:
                    export, kind = routes[self.path]
                    export(kind.FromString(body))
                self.send_response(200 if self.path in routes else 404)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server.server_port, lambda: (server.shutdown(), server.server_close())


def _trace(root, spans):
    children = [span for span in spans if span.parent_id == root.span_id]
    return Trace(root, sorted(children, key=lambda span: (span.start_ns, span.end_ns)), spans)


def _value(value):
    plain = getattr(value, value.WhichOneof("value"))
    return [_value(each) for each in plain.values] if value.HasField("array_value") else plain


def _attributes(owner):
    return {pair.key: _value(pair.value) for pair in owner.attributes}


def _span(span, resource):
    return Span(
        name=span.name,
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        attributes=_attributes(span),
        events=[(event.name, _attributes(event)) for event in span.events],
        links=[(to.trace_id.hex(), to.span_id.hex(), _attributes(to)) for to in span.links],
        error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
        resource=_attributes(resource),
        trace_state=span.trace_state,
    )
