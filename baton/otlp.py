"""Sends OTLP to the collector that the standard OTEL_* variables name.

OpenTelemetry's own exporters take only the SDK's objects, and making and encoding those would
be most of the cost of a trace.
"""

import functools
import gzip
import http.client
import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import unquote, urlsplit

import grpc
from google.protobuf.message import Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.sdk.resources import SERVICE_NAME, Resource

from baton.tls import Certificates, Tls

log = logging.getLogger(__name__)

Value = str | bool | int | float | Sequence[str]
Attributes = Mapping[str, Value]

_GRPC_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_GRPC_OPTIONS = (("grpc.max_reconnect_backoff_ms", 5000),)
_PASSING_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED)
_PASSING_STATUSES = (429, 502, 503, 504)
_FIRST_BACKOFF_S = 0.5
_HEADER_NAME = re.compile(r"[-_.a-z0-9]+(?<!-bin)")  # what both gRPC and HTTP take with text


class _Failure(Exception):
    def __init__(self, cause: str, passing: bool) -> None:
        super().__init__(cause)
        self.passing = passing


class Exporter:
    """Of one signal, "traces" or "metrics". Raises ValueError or OSError for a bad variable."""

    def __init__(self, signal: str) -> None:
        self._signal = signal
        self._timeout_s = positive(_name(signal, "TIMEOUT"), 10_000) / 1000
        self._headers = _headers(signal)
        self._gzip = _choice(signal, "COMPRESSION", ("none", "gzip"), "none") == "gzip"
        endpoint = _variable(signal, "ENDPOINT")
        self._url = url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        if not url.hostname or url.scheme not in ("", "http", "https"):
            raise ValueError(f"{_name(signal, 'ENDPOINT')} must be like http://HOST:4317")
        if "@" in url.netloc:
            where = f"{_name(signal, 'HEADERS')}, not in {_name(signal, 'ENDPOINT')}"
            raise ValueError(f"credentials go in {where}")
        insecure = _variable(signal, "INSECURE").lower() == "true"
        self._secure = url.scheme == "https" or not (url.scheme or insecure)
        usual = "http/protobuf" if url.port == 4318 or "/v1/" in url.path else "grpc"
        protocol = _choice(signal, "PROTOCOL", ("grpc", "http/protobuf"), usual)
        self._post = self._over_grpc() if protocol == "grpc" else self._over_http()
        self._way = f"{protocol} {'with' if self._secure else 'without'} TLS"
        self._failing = False

    @classmethod
    def if_configured(cls, signal: str) -> "Exporter | None":
        disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
        named = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() or "otlp"
        wanted = not disabled and "otlp" in map(str.strip, named.split(","))
        return cls(signal) if wanted and _variable(signal, "ENDPOINT") else None

    def send(self, request: Message, closing: threading.Event) -> None:
        """Blocks, and tries again until the timeout or `closing`. A run of failures logs once."""
        data = request.SerializeToString()
        deadline_s, backoff_s = time.monotonic() + self._timeout_s, _FIRST_BACKOFF_S
        while True:
            try:
                self._post(data)
            except _Failure as failure:
                if not failure.passing or time.monotonic() + backoff_s > deadline_s:
                    return self._warn(failure)
                if closing.wait(backoff_s):
                    return self._warn(failure)
                backoff_s *= 2
            else:
                self._failing = False
                return None

    def _warn(self, failure: _Failure) -> None:
        if not self._failing:
            self._failing = True
            log.warning(
                "the collector takes no %s (%s) by %s; check %s, or set OTEL_%s_EXPORTER=none",
                *(self._signal, failure, self._way),
                *(_name(self._signal, "ENDPOINT"), self._signal.upper()),
            )

    def _certificates(self) -> Certificates:
        """gRPC checks nothing, and aborts the process on a key that has no certificate."""
        names = ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
        ca, key, cert = (os.path.expanduser(_variable(self._signal, n)) or None for n in names)
        if bool(key) != bool(cert):
            pair = " and ".join(_name(self._signal, name) for name in names[1:])
            raise ValueError(f"{pair} go together")
        return Certificates(Tls(ca=ca, key=key, cert=cert))

    def _over_grpc(self) -> Callable[[bytes], None]:
        address = self._url.netloc
        if self._secure:
            channel = grpc.secure_channel(
                address, self._certificates().for_channel(), _GRPC_OPTIONS
            )
        else:
            channel = grpc.insecure_channel(address, _GRPC_OPTIONS)
        compression = grpc.Compression.Gzip if self._gzip else None
        metadata = tuple(self._headers.items())

        def post(data: bytes) -> None:
            export: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            export = channel.unary_unary(_GRPC_METHODS[self._signal])
            try:
                export(data, self._timeout_s, metadata, compression=compression)
            except grpc.RpcError as error:
                raise _Failure(error.code().name, error.code() in _PASSING_CODES) from None

        return post

    def _over_http(self) -> Callable[[bytes], None]:
        url, path = self._url, self._url.path or "/"
        if _name(self._signal, "ENDPOINT") == "OTEL_EXPORTER_OTLP_ENDPOINT":
            base = path.rstrip("/").removesuffix("/v1/traces")
            path = f"{base}/v1/{self._signal}"
        target = f"{path}?{url.query}" if url.query else path
        connect: Callable[..., http.client.HTTPConnection] = http.client.HTTPConnection
        if self._secure:
            tls = self._certificates().tls
            context = ssl.create_default_context(cafile=tls.ca)
            if tls.cert:
                context.load_cert_chain(tls.cert, tls.key)
            connect = functools.partial(http.client.HTTPSConnection, context=context)
        headers = self._headers | {"content-type": "application/x-protobuf"}
        headers |= {"content-encoding": "gzip"} if self._gzip else {}

        def post(data: bytes) -> None:
            connection = connect(url.netloc, timeout=self._timeout_s)
            try:
                body = gzip.compress(data, compresslevel=1) if self._gzip else data
                connection.request("POST", target, body, headers)
                status = connection.getresponse().status
            except (OSError, http.client.HTTPException) as error:
                raise _Failure(type(error).__name__, passing=True) from None
            finally:
                connection.close()
            if status >= 300:
                raise _Failure(f"HTTP {status}", status in _PASSING_STATUSES)

        return post


def resource(service_name: str) -> resource_pb2.Resource:
    """The name holds unless the variables give one."""
    attributes = dict(Resource.create().attributes)
    if str(attributes[SERVICE_NAME]).startswith("unknown_service"):
        attributes[SERVICE_NAME] = service_name
    return resource_pb2.Resource(attributes=pairs({k: str(v) for k, v in attributes.items()}))


def pairs(attributes: Attributes) -> list[KeyValue]:
    return [
        _pair(key, tuple(value) if isinstance(value, list) else value)
        for key, value in attributes.items()
    ]


@functools.lru_cache(maxsize=4096, typed=True)  # most pairs are the same in every trace
def _pair(key: str, value: Value) -> KeyValue:
    return KeyValue(key=key, value=_any(value))


def _any(value: Value) -> AnyValue:
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, float):
        return AnyValue(double_value=value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return AnyValue(int_value=value)
    if isinstance(value, str | int):
        return AnyValue(string_value=utf8(str(value)))
    return AnyValue(array_value=ArrayValue(values=map(_any, value)))


def utf8(text: str) -> str:
    """Protobuf refuses the lone surrogates that JSON and file names can bring."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def positive(name: str, default: int) -> int:
    """The value of a variable. Raises ValueError."""
    value = os.environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def _name(signal: str, setting: str) -> str:
    """A signal's own variable goes before the one for all signals."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return own if os.environ.get(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def _variable(signal: str, setting: str) -> str:
    return os.environ.get(_name(signal, setting), "").strip()


def _headers(signal: str) -> dict[str, str]:
    """The SDK's reader skips a malformed header and logs it, with the key that it holds."""
    headers = {}
    for entry in filter(str.strip, _variable(signal, "HEADERS").split(",")):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        plain = value.isascii() and value.isprintable()
        if not (equals and plain and _HEADER_NAME.fullmatch(name.lower())):
            raise ValueError(
                f"{_name(signal, 'HEADERS')} must be like NAME=VALUE,NAME=VALUE, "
                "in ASCII and with no quotes around it"
            )
        headers[name.lower()] = value
    return headers


def _choice(signal: str, setting: str, choices: tuple[str, ...], default: str) -> str:
    value = _variable(signal, setting).lower() or default
    if value not in choices:
        raise ValueError(f"{_name(signal, setting)} must be {' or '.join(choices)}, not {value!r}")
    return value
