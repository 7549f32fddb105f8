"""A real Jaeger on loopback. This release has no OTLP port, so a relay stands in front of it."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import grpc
from google.protobuf import descriptor_pb2, message_factory

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, wait_until
from tests.support.collector import Collector
from tests.support.contest import get

PROGRAM = Path(__file__).parents[2] / "build/tools/jaeger/bin/jaeger-all-in-one"

_LISTENERS = (
    "collector.grpc-server.host-port",
    "query.http-server.host-port",
    "admin.http.host-port",
    "collector.http-server.host-port",
    "query.grpc-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
)
_KINDS = {"bool_value": (1, "flag"), "int_value": (2, "whole"), "double_value": (3, "real")}


class Jaeger(Collector):
    """`env` makes Baton export to it."""

    def __init__(self, folder, intake, url):
        self.url = url
        self._post_type = _compile(Path(folder))
        self._channel = grpc.insecure_channel(intake)
        super().__init__()

    def Export(self, request, context=None):
        post = self._channel.unary_unary("/jaeger.api_v2.CollectorService/PostSpans")
        for group in request.resource_spans:
            (name,) = (p.value for p in group.resource.attributes if p.key == "service.name")
            spans = [_span(span) for scope in group.scope_spans for span in scope.spans]
            batch = {"service": {"name": name.string_value}, "spans": spans}
            post(self._post_type(batch=batch).SerializeToString(), 60, wait_for_ready=True)
        return super().Export(request, context)

    def api(self, path, **query):
        body = get(f"{self.url}/api/{path}?{urlencode(query)}")
        return (body and json.loads(body)["data"]) or []

    def close(self):
        super().close()
        self._channel.close()


@contextlib.contextmanager
def jaeger(folder):
    assert PROGRAM.exists(), "Jaeger is missing; run `make tools`"
    addresses = {name: f"{HOST}:{reserve_port(HOST, 0)}" for name in _LISTENERS}
    intake, query, *_ = addresses.values()
    flags = [f"--{name}={address}" for name, address in addresses.items()]
    # By default it traces itself, to whatever listens on a fixed port.
    agent = addresses["processor.jaeger-compact.server-host-port"].rpartition(":")[2]
    with (Path(folder) / "jaeger.log").open("wb") as log:
        process = subprocess.Popen(
            [PROGRAM, *flags, f"--reporter.grpc.host-port={intake}"],
            env={"JAEGER_DISABLED": "true", "JAEGER_AGENT_HOST": HOST, "JAEGER_AGENT_PORT": agent},
            stdout=log,
            stderr=log,
        )
    try:
        wait_until(lambda: get(f"http://{query}/api/services"), "Jaeger")
        with Jaeger(folder, intake, f"http://{query}") as relay:
            relay.pid = process.pid
            yield relay
    finally:
        process.kill()
        process.wait()


def _compile(folder):
    output, source = folder / "jaeger.descriptors", Path(__file__).with_suffix(".proto")
    # In this process, protoc's copy of protobuf would crash nixl's.
    protoc = [sys.executable, "-m", "grpc_tools.protoc"]
    subprocess.run([*protoc, f"-I{source.parent}", f"-o{output}", source.name], check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
    return message_factory.GetMessages(files)["relay.Post"]


def _span(span):
    parents = [{"trace_id": span.trace_id, "span_id": span.parent_span_id}]
    links = [{"trace_id": to.trace_id, "span_id": to.span_id, "is_link": True} for to in span.links]
    failed = span.status.code == span.status.STATUS_CODE_ERROR
    return {
        "trace_id": span.trace_id,
        "span_id": span.span_id,
        "name": span.name,
        "references": parents * bool(span.parent_span_id) + links,
        "start": _time(span.start_time_unix_nano),
        "duration": _time(span.end_time_unix_nano - span.start_time_unix_nano),
        "tags": _tags(span) + [{"key": "error", "kind": 1, "flag": True}] * failed,
        "events": [
            {"at": _time(e.time_unix_nano), "tags": [{"key": "event", "text": e.name}, *_tags(e)]}
            for e in span.events
        ],
    }


def _time(ns):
    return {"seconds": ns // 10**9, "nanos": ns % 10**9}


def _tags(owner):
    return [_tag(pair.key, pair.value) for pair in owner.attributes]


def _tag(key, value):
    which = value.WhichOneof("value")
    if which == "array_value":
        return {"key": key, "text": json.dumps([v.string_value for v in value.array_value.values])}
    kind, field = _KINDS.get(which, (0, "text"))
    return {"key": key, "kind": kind, field: getattr(value, which)}
