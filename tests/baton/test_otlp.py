"""The exporter, against real servers."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from baton import otlp
from tests.support.collector import Collector

REQUEST = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": [{"name": "s"}]}]}])


def exporter(monkeypatch, **settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(value))
    return otlp.Exporter("traces")


def answering(*statuses):
    """A server that notes the path of each call."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            paths.append(self.path)
            self.send_response_only(statuses[len(paths) - 1])
            self.end_headers()

    return HTTPServer(("127.0.0.1", 0), Handler), paths


def serve(server, calls):
    def run():
        with server:
            for _ in range(calls):
                server.handle_request()

    threading.Thread(target=run, daemon=True).start()


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_headers_and_compression_apply_and_a_signals_own_variable_wins(monkeypatch, protocol):
    with Collector(protocol) as collector:
        endpoint = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
        headers = {"HEADERS": "x-key=any", "TRACES_HEADERS": "X-Key=a%20b,x-more=c"}
        sender = exporter(
            monkeypatch, ENDPOINT=endpoint, PROTOCOL=protocol, COMPRESSION="gzip", **headers
        )
        sender.send(REQUEST, threading.Event())
    assert [span.name for span in collector.spans[""]] == ["s"]
    assert (collector.headers["x-key"], collector.headers["x-more"]) == ("a b", "c")


def test_a_busy_collector_is_tried_again_and_a_run_of_refusals_warns_once(monkeypatch, caplog):
    server, paths = answering(503, 200, 404, 404, 200, 400)
    serve(server, 6)
    sender = exporter(monkeypatch, TRACES_ENDPOINT=f"http://127.0.0.1:{server.server_port}/v1/x")
    for _ in range(5):
        sender.send(REQUEST, threading.Event())
    assert paths == ["/v1/x"] * 6
    assert [message.split("(")[1][:8] for message in caplog.messages] == ["HTTP 404", "HTTP 400"]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_an_absent_collector_is_given_up(monkeypatch, caplog, protocol):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        sender = exporter(monkeypatch, ENDPOINT=endpoint, PROTOCOL=protocol, TIMEOUT=200)
        sender.send(REQUEST, threading.Event())
    assert "the collector takes no traces" in caplog.text
    assert f"by {protocol} without TLS" in caplog.text


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"HEADERS": "Authorization: Bearer hush"}, "HEADERS must be like NAME=VALUE"),
        ({"HEADERS": "Authorization: Basic hush=="}, "HEADERS must be like NAME=VALUE"),
        ({"HEADERS": '"Authorization=Bearer hush"'}, "no quotes"),
        ({"HEADERS": "x-key=hush%0Amore"}, "HEADERS must be like NAME=VALUE"),
        ({"ENDPOINT": "https://me:hush@127.0.0.1:1"}, "credentials go in"),
        ({"CLIENT_KEY": __file__}, "CLIENT_CERTIFICATE go together"),
        ({"CERTIFICATE": "/dev/null"}, "no certificate in PEM format"),
    ],
)
def test_credentials_that_cannot_work_are_refused_and_not_quoted(
    monkeypatch, caplog, protocol, settings, complaint
):
    with pytest.raises(ValueError, match=complaint) as raised:
        exporter(monkeypatch, PROTOCOL=protocol, **{"ENDPOINT": "https://127.0.0.1:1"} | settings)
    assert "hush" not in str(raised.value) + caplog.text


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

    https, paths = answering(200)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    own.configure_cert(context)
    ca.configure_trust(context)
    https.socket = context.wrap_socket(https.socket, server_side=True)
    serve(https, 1)
    endpoint = f"https://127.0.0.1:{https.server_port}"
    sender = exporter(monkeypatch, ENDPOINT=endpoint, PROTOCOL="http/protobuf", **files)
    sender.send(REQUEST, threading.Event())
    assert paths == ["/v1/traces"]

    root, key, cert = (pem.bytes() for pem in pems.values())
    with Collector() as collector:
        server = grpc.server(ThreadPoolExecutor(1))
        service_grpc.add_TraceServiceServicer_to_server(collector, server)
        credentials = grpc.ssl_server_credentials([(key, cert)], root, require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", credentials)
        server.start()
        sender = exporter(monkeypatch, ENDPOINT=f"127.0.0.1:{port}", PROTOCOL="grpc")
        sender.send(REQUEST, threading.Event())
        server.stop(None)
    assert collector.spans


def test_values_keep_their_types_and_none_is_too_odd_to_send():
    values = {"a": True, "b": 1, "c": 1.0, "d": ["x"], "e": 2**64 - 1, "f": "é\ud800"}
    kinds = [pair.value.WhichOneof("value").split("_")[0] for pair in otlp.pairs(values)]
    assert kinds == ["bool", "int", "double", "array", "string", "string"]
    assert [otlp.pairs({"a": v})[0].value.HasField("bool_value") for v in (True, 1)] == [
        True,
        False,
    ]
