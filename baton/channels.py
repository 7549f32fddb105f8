"""How every Baton channel and server is opened."""

import asyncio
import re

import grpc

from baton.settings import SettingError
from baton.tls import Certificates

# Room for a prompt of millions of tokens, or a large tokenizer.
MAX_MESSAGE_BYTES = 64 * 2**20

_PING_MS = 10_000
_STATUS_DELAY_S = 0.05

_SHARED = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A stream may be silent for minutes while its request waits. Pings keep it up, and find a
    # peer that froze or was cut off.
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
)

CHANNEL_OPTIONS = (
    *_SHARED,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)

SERVER_OPTIONS = (
    *_SHARED,
    ("grpc.so_reuseport", 0),  # or two servers share a port silently
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)


Options = tuple[tuple[str, int | str], ...]

# What gRPC says of a handshake that no retry will mend, and what that means.
_TLS_FAULTS = {
    "WRONG_VERSION_NUMBER": "it does not use TLS; leave out the TLS settings",
    "certificate has expired": "its certificate has expired",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not trusted; check --tls-ca",
    "ostname Verification": "its certificate is for another name; check --tls-server-name",
    "is not in peer certificate": "its certificate is for another name; check --tls-server-name",
}
_HANG_UPS = ("socket closed", "reset by peer", "broken pipe", "end of tcp stream", "ssl_error")


def check_address(address: str, name: str) -> None:
    """Refuses a URL, but not gRPC's own schemes, such as dns: and unix:. Raises SettingError."""
    if url := re.match(r"(https?|grpcs?|tcp)://", address, re.IGNORECASE):
        raise SettingError(f"{name} must be HOST:PORT; leave out {url[0]}")


def open_channel(
    address: str,
    certificates: Certificates | None = None,
    options: Options = CHANNEL_OPTIONS,
) -> grpc.aio.Channel:
    """Call it inside the loop that will use the channel."""
    if certificates is None:
        return grpc.aio.insecure_channel(address, options)
    credentials = certificates.for_channel()
    return grpc.aio.secure_channel(address, credentials, _naming(certificates, options))


def open_blocking_channel(
    address: str, certificates: Certificates | None, options: Options
) -> grpc.Channel:
    if certificates is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, certificates.for_channel(), _naming(certificates, options))


def add_port(
    server: grpc.aio.Server,
    address: str,
    certificates: Certificates | None,
    require_client_cert: bool,
) -> int:
    """Returns the port. Raises RuntimeError if it cannot be bound."""
    if certificates is None:
        return server.add_insecure_port(address)
    return server.add_secure_port(address, certificates.for_server(require_client_cert))


def stop_writing_at_end(call: grpc.aio.Call, writer: asyncio.Task[None]) -> None:
    """In grpc.aio a write that meets the stream's end sets the status to INTERNAL.

    If the real status came first, this keeps it. If not, `real_error` waits for it.
    """

    def stop(_: object) -> None:
        writer.cancel()

    call.add_done_callback(stop)


async def real_error(call: grpc.aio.Call, error: grpc.aio.AioRpcError) -> grpc.aio.AioRpcError:
    if error.code() is not grpc.StatusCode.INTERNAL:
        return error
    await asyncio.sleep(_STATUS_DELAY_S)
    code, trailers = await call.code(), await call.trailing_metadata()
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, await call.details())


def short_cause(details: str) -> str:
    """What went wrong, from the details of an UNAVAILABLE."""
    if "http1.x server" in details:
        return "that is an HTTP port; use the scheduler's --port, not its --http-port"
    # gRPC puts the cause, such as "Connection refused", at the end of a long chain.
    return details.rpartition(": ")[2] if "last error" in details else details


def tls_fault(details: str) -> str | None:
    """What is wrong with the server's TLS, if the details of an UNAVAILABLE show it for certain."""
    return next((fault for sign, fault in _TLS_FAULTS.items() if sign in details), None)


def tls_advice(details: str, certificates: Certificates | None) -> str | None:
    """The same, or else a guess: a server that turns down a handshake just hangs up."""
    if fault := tls_fault(details):
        return fault
    if "failed to connect" not in details or not any(s in details.lower() for s in _HANG_UPS):
        return None
    if certificates is None:
        return "it hung up, as a TLS port does on plain text; if it is one, give --tls-ca or --tls"
    if certificates.tls.cert:
        return "it hung up; check that it uses TLS, and that its --tls-ca signed this --tls-cert"
    return "it hung up; if it wants a client certificate, give --tls-cert and --tls-key"


def _naming(certificates: Certificates, options: Options) -> Options:
    name = certificates.tls.server_name
    return (*options, ("grpc.ssl_target_name_override", name)) if name else options


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
