"""Chooses OpenTelemetry's exporter for a signal. The exporter reads the other OTEL_* variables.

Baton differs from the Python SDK in three ways: nothing is exported without an endpoint, port 4318
or a /v1/ path means HTTP, and the timeout is in milliseconds, as the specification has it.
"""

import logging
import math
import os
import ssl
from typing import Any, Literal
from urllib.parse import SplitResult, urlsplit

import grpc
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.util.re import parse_env_headers

from baton.net.proxy import grpc_proxy_options, must_bypass_proxy
from baton.net.tls import Certificates, Tls

log = logging.getLogger(__name__)

Signal = Literal["traces", "metrics"]

SCOPE = InstrumentationScope("baton")


def create_exporter(signal: Signal) -> Any:
    """The signal's exporter, or None. A variable that cannot be used is logged, and never fatal."""
    disabled = _env("OTEL_SDK_DISABLED").lower() == "true"
    names = (_env(f"OTEL_{signal.upper()}_EXPORTER").lower() or "otlp").split(",")
    if disabled or "otlp" not in map(str.strip, names) or not _setting(signal, "ENDPOINT"):
        return None
    try:
        return _create(signal)
    except (ValueError, RuntimeError, ImportError) as error:
        log.error("exporting no %s; check the OTEL_EXPORTER_OTLP_* variables: %s", signal, error)
        return None


def create_resource(service_name: str) -> Resource:
    """`service_name` holds unless the variables give another."""
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: service_name}))
    return resource


def env_int(name: str, default: int, least: int = 1) -> int:
    value = _env(name)
    if value.isdecimal() and len(value) <= 10 and least <= int(value) < 2**31:
        return int(value)
    if value:
        log.warning("%s must be a whole number from %d to 2^31; using %d", name, least, default)
    return default


def _create(signal: Signal) -> Any:
    endpoint = _setting(signal, "ENDPOINT")
    url = urlsplit(endpoint if ":/" in endpoint else f"//{endpoint}")
    insecure = url.scheme == "http" or (
        url.scheme != "https" and _setting(signal, "INSECURE").lower() == "true"
    )
    headers = parse_env_headers(_setting(signal, "HEADERS"), liberal=True)
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise ValueError("a header is not printable ASCII")  # the exporter's error would quote it
    timeout_s = (env_int(_variable(signal, "TIMEOUT"), 10_000, least=0) or math.inf) / 1000
    protocol = _setting(signal, "PROTOCOL").lower()
    looks_like_http = url.netloc.endswith(":4318") or "/v1/" in url.path
    is_http = protocol.startswith("http/") or (protocol != "grpc" and looks_like_http)
    if protocol not in ("", "grpc", "http/protobuf"):
        used = "http/protobuf" if is_http else "grpc"
        log.warning("%s is not supported; using %s", _variable(signal, "PROTOCOL"), used)
    return (_over_http if is_http else _over_grpc)(signal, url, insecure, timeout_s)


def _over_grpc(signal: Signal, url: SplitResult, insecure: bool, timeout_s: float) -> Any:
    # Imported only now, so that a process that exports nothing does not need them installed.
    from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    if "@" in url.netloc:  # the exporter would log them
        raise ValueError("credentials go in the headers, not in the endpoint")
    target = url.netloc or _setting(signal, "ENDPOINT")
    gzip = _setting(signal, "COMPRESSION").lower() == "gzip"  # the exporter refuses "none"
    options: Any = (("grpc.max_reconnect_backoff_ms", 5000), *grpc_proxy_options(target))
    return (OTLPSpanExporter if signal == "traces" else OTLPMetricExporter)(
        endpoint=target,
        insecure=insecure,
        credentials=None if insecure else _certificates(signal).for_channel(),
        timeout=timeout_s,
        compression=grpc.Compression.Gzip if gzip else grpc.Compression.NoCompression,
        channel_options=options,
    )


def _over_http(signal: Signal, url: SplitResult, insecure: bool, timeout_s: float) -> Any:
    import requests
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    url = url._replace(scheme=url.scheme or ("http" if insecure else "https"))
    if _variable(signal, "ENDPOINT") == "OTEL_EXPORTER_OTLP_ENDPOINT":
        url = url._replace(path=f"{url.path.rstrip('/').removesuffix('/v1/traces')}/v1/{signal}")
    tls = Tls() if insecure else _certificates(signal).tls
    session, direct = None, must_bypass_proxy(url.netloc)
    if direct or tls.ca:  # requests would put REQUESTS_CA_BUNDLE before the collector's own CA
        session = requests.Session()
        session.trust_env = False
        session.proxies = {} if direct else requests.utils.get_environ_proxies(url.geturl())
    exporter: Any = OTLPSpanExporter if signal == "traces" else OTLPMetricExporter
    ca = tls.ca or ssl.get_default_verify_paths().cafile  # the system's, not those of requests
    return exporter(url.geturl(), ca, tls.key, tls.cert, timeout=timeout_s, session=session)


def _certificates(signal: Signal) -> Certificates:
    """Checked here, since gRPC aborts the process on a key that has no certificate."""
    names = ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
    ca, key, cert = (os.path.expanduser(_setting(signal, name)) or None for name in names)
    if bool(key) != bool(cert):
        raise ValueError("CLIENT_KEY and CLIENT_CERTIFICATE go together")
    return Certificates(Tls(ca=ca, key=key, cert=cert))


def _variable(signal: Signal, setting: str) -> str:
    """A signal's own variable goes before the one for all signals."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return own if _env(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def _setting(signal: Signal, setting: str) -> str:
    return _env(_variable(signal, setting))


def _env(name: str) -> str:
    return os.environ.get(name, "").strip()


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK logs a malformed header whole, and it may hold a key."""
    record.msg, record.args = "skipping an entry of OTEL_*_HEADERS that is not NAME=VALUE", ()
    return True


logging.getLogger(parse_env_headers.__module__).addFilter(_hide_header)
