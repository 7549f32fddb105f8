"""The OTEL_* variables choose an exporter, which is tried against real servers."""

import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.trace import SpanContext

from baton.telemetry.exporters import create_exporter
from tests.support.collector import Collector

SPANS = [ReadableSpan("s", SpanContext(1, 1, False), start_time=1, end_time=2)]
PROTOCOLS = ["grpc", "http/protobuf"]


def exporter(monkeypatch, **settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(value))
    return create_exporter("traces")


def delivers(sender):
    try:
        return sender.export(SPANS) is SpanExportResult.SUCCESS
    finally:
        sender.shutdown()


def answering(*statuses, headers=(), body=b""):
    """A server that notes the path of each call."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            paths.append(self.path)
            self.send_response_only(statuses[len(paths) - 1])
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    return HTTPServer(("127.0.0.1", 0), Handler), paths


def serve(server, calls):
    def run():
        with server:
            for _ in range(calls):
                server.handle_request()

    threading.Thread(target=run, daemon=True).start()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_headers_and_compression_apply_and_a_signals_own_variable_wins(monkeypatch, protocol):
    with Collector(protocol) as collector:
        endpoint = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
        settings = {"HEADERS": "x-key=any", "TRACES_HEADERS": "X-Key=a%20b,x-more=c"}
        settings |= {"ENDPOINT": endpoint, "PROTOCOL": protocol, "COMPRESSION": "gzip"}
        assert delivers(exporter(monkeypatch, **settings))
    assert (collector.headers["x-key"], collector.headers["x-more"]) == ("a b", "c")


@pytest.mark.parametrize(
    ("protocol", "endpoint", "settings"),
    [
        ("grpc", "dns:///localhost:{}", {"INSECURE": "true"}),
        ("grpc", "ipv4:127.0.0.1:{}", {"INSECURE": "TRUE"}),
        ("grpc", "grpc://127.0.0.1:{}", {"TRACES_INSECURE": "true"}),
        ("grpc", "localhost:{}", {"INSECURE": "true", "COMPRESSION": "none"}),
        ("grpc", " http://127.0.0.1:{}/ ", {"INSECURE": "false", "TIMEOUT": "0"}),
        ("grpc", "http://127.0.0.1:{}", {"COMPRESSION": "", "TRACES_ENDPOINT": "", "PROTOCOL": ""}),
        ("grpc", "http://127.0.0.1:{}", {"COMPRESSION": "zstd", "TIMEOUT": "10s", "PROTOCOL": "x"}),
        ("grpc", "http://127.0.0.1:{}", {"TIMEOUT": "9" * 5000}),
        ("http", "http://127.0.0.1:{}/v1/traces", {"TIMEOUT": "0"}),
        ("http", "127.0.0.1:{}/v1/traces", {"INSECURE": "true"}),
        ("http", "http://127.0.0.1:{}/", {"PROTOCOL": "http/json", "COMPRESSION": "zstd"}),
    ],
)
def test_unusual_values_still_reach_the_collector(monkeypatch, protocol, endpoint, settings):
    with Collector(protocol) as collector:
        port = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"].rpartition(":")[2]
        assert delivers(exporter(monkeypatch, ENDPOINT=endpoint.format(port), **settings))
    assert collector.spans


def test_port_4318_means_http(monkeypatch):
    assert ".http." in type(exporter(monkeypatch, ENDPOINT="http://127.0.0.1:4318")).__module__


@pytest.mark.parametrize(("wait_s", "calls"), [("0", 2), ("3600", 1)])
def test_retry_after_is_obeyed_unless_it_is_past_the_timeout(monkeypatch, wait_s, calls):
    server, paths = answering(429, 200, headers=[("Retry-After", wait_s)])
    serve(server, calls)
    sender = exporter(monkeypatch, TRACES_ENDPOINT=f"http://127.0.0.1:{server.server_port}/v1/x")
    assert (delivers(sender), paths) == (calls == 2, ["/v1/x"] * calls)


def test_a_partial_success_is_not_sent_again(monkeypatch):
    reply = ExportTraceServiceResponse(partial_success={"rejected_spans": 1})
    server, paths = answering(200, body=reply.SerializeToString())
    serve(server, 1)
    sender = exporter(monkeypatch, TRACES_ENDPOINT=f"http://127.0.0.1:{server.server_port}/v1/x")
    assert (delivers(sender), len(paths)) == (True, 1)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_timeout_is_in_milliseconds(monkeypatch, protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert not delivers(exporter(monkeypatch, ENDPOINT=endpoint, PROTOCOL=protocol, TIMEOUT=99))


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("entry", ["Authorization: Bearer hush", '"Authorization=Bearer hush"'])
def test_a_malformed_header_is_skipped_and_not_quoted(monkeypatch, caplog, protocol, entry):
    with Collector(protocol) as collector:
        endpoint = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
        headers = f"{entry},x-more=c"
        assert delivers(
            exporter(monkeypatch, ENDPOINT=endpoint, PROTOCOL=protocol, HEADERS=headers)
        )
    assert collector.headers["x-more"] == "c"
    assert "not NAME=VALUE" in caplog.text and "hush" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"HEADERS": "x-key=hush%0Amore"}, "not printable"),
        ({"ENDPOINT": "https://me:hush@127.0.0.1:1"}, "credentials go in"),
        ({"ENDPOINT": "http://[::1"}, "IPv6"),
        ({"CLIENT_KEY": __file__}, "CLIENT_CERTIFICATE go together"),
        ({"CERTIFICATE": "/dev/null", "PROTOCOL": "http/protobuf"}, "no certificate in PEM format"),
    ],
)
def test_what_cannot_work_is_logged_without_its_secrets(monkeypatch, caplog, settings, complaint):
    assert exporter(monkeypatch, **{"ENDPOINT": "https://127.0.0.1:1"} | settings) is None
    assert complaint in caplog.text and "hush" not in caplog.text


@pytest.mark.slow
def test_with_no_endpoint_the_exporters_need_not_be_installed():
    program = (
        "import sys; sys.modules['opentelemetry.exporter'] = sys.modules['requests'] = None\n"
        "import baton.telemetry.tracing, baton.worker, scheduler_svc.server.app\n"
        "baton.telemetry.tracing.Tracing('test').close(1)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_mutual_tls_works_over_both_protocols(monkeypatch, tmp_path):
    ca = trustme.CA()
    own = ca.issue_cert("127.0.0.1")
    pems = {
        "CERTIFICATE": ca.cert_pem,
        "CLIENT_KEY": own.private_key_pem,
        "CLIENT_CERTIFICATE": own.cert_chain_pems[0],
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    files = {name: tmp_path / name for name in pems}
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "/dev/null")  # which the collector's CA goes before

    https, paths = answering(200)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    own.configure_cert(context)
    ca.configure_trust(context)
    https.socket = context.wrap_socket(https.socket, server_side=True)
    serve(https, 1)
    endpoint = f"https://127.0.0.1:{https.server_port}"
    sender = exporter(monkeypatch, ENDPOINT=endpoint, PROTOCOL="http/protobuf", **files)
    assert delivers(sender)
    assert paths == ["/v1/traces"]

    root, key, cert = (pem.bytes() for pem in pems.values())
    with Collector() as collector:
        server = grpc.server(ThreadPoolExecutor(1))
        service_grpc.add_TraceServiceServicer_to_server(collector, server)
        credentials = grpc.ssl_server_credentials([(key, cert)], root, require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", credentials)
        server.start()
        sender = exporter(monkeypatch, ENDPOINT=f"127.0.0.1:{port}", PROTOCOL="grpc")
        assert delivers(sender)
        server.stop(None)
    assert collector.spans
