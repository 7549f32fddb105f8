"""How every Baton channel and server is opened."""

import asyncio
import ipaddress
import re
from collections.abc import Sequence

import grpc

from baton.config.settings import SettingError
from baton.net.proxy import grpc_proxy_options
from baton.net.tls import Certificates

# Room for a prompt of millions of tokens, or a large tokenizer.
MAX_MESSAGE_BYTES = 64 * 2**20

_STATUS_DELAY_S = 0.05

Options = tuple[tuple[str, int | str], ...]

_SHARED = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
)


def _pings(every_ms: int, timeout_ms: int) -> Options:
    """They keep a silent stream up, and find a peer that froze or was cut off."""
    return (
        ("grpc.keepalive_time_ms", every_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    )


CHANNEL_OPTIONS = (
    *_SHARED,
    # A caller has left a frozen leader by the time that a standby takes its lease.
    *_pings(every_ms=3000, timeout_ms=5000),
    # Despite its name, this is how long one attempt to connect may take. Until an attempt on a dead
    # address ends, the name's other addresses get no second try. The default is 20 s.
    ("grpc.min_reconnect_backoff_ms", 3000),
    # A rollout gives the schedulers new addresses. The default is 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)

SERVER_OPTIONS = (
    *_SHARED,
    *_pings(every_ms=10_000, timeout_ms=10_000),
    ("grpc.so_reuseport", 0),  # or two servers share a port silently
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)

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
    _split(address, name)


def check_cells(addresses: Sequence[str]) -> None:
    """Raises SettingError."""
    for index, address in enumerate(addresses):
        if not address.strip():
            raise SettingError("--cell must be HOST:PORT, and is empty")
        check_address(address, "--cell")
        if address in addresses[:index]:
            raise SettingError(f"--cell names {address} twice")


def open_channel(
    address: str,
    certificates: Certificates | None = None,
    options: Options = CHANNEL_OPTIONS,
) -> grpc.aio.Channel:
    """Call it inside the loop that will use the channel."""
    target, options = _aim(address, certificates, options)
    if certificates is None:
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, certificates.for_channel(), options)


def open_blocking_channel(
    address: str, certificates: Certificates | None, options: Options
) -> grpc.Channel:
    target, options = _aim(address, certificates, options)
    if certificates is None:
        return grpc.insecure_channel(target, options)
    return grpc.secure_channel(target, certificates.for_channel(), options)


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


def _aim(address: str, certificates: Certificates | None, options: Options) -> tuple[str, Options]:
    """gRPC's name for an address or a list of them, and options that say whom to expect there."""
    target, listed = address, _split(address, "the address")
    if listed:
        target = ("ipv6:" if listed[0].startswith("[") else "ipv4:") + ",".join(listed)
    options = (*options, *grpc_proxy_options(target))
    if certificates and (name := certificates.tls.server_name):
        return target, (*options, ("grpc.ssl_target_name_override", name))
    return target, (*options, ("grpc.default_authority", listed[0])) if listed else options


def _split(address: str, name: str) -> list[str]:
    """The entries, if it is a list. gRPC takes only numbers in one. Raises SettingError."""
    if "," not in address or address.startswith(("ipv4:", "ipv6:", "unix:")):
        return []
    entries = address.replace(",", " ").split()
    if {_ip_version(entry) for entry in entries} not in ({4}, {6}):
        raise SettingError(
            f"{name} is a list, so each entry must be IP:PORT, all IPv4 or all IPv6; "
            "for hosts with names, give one name that resolves to them all"
        )
    return entries


def _ip_version(entry: str) -> int | None:
    found = re.fullmatch(r"(?:([0-9.]+)|\[(.*:.*)\]):([0-9]{1,5})", entry)
    if not found or not 0 < int(found[3]) < 2**16:
        return None
    try:
        return ipaddress.ip_address(found[1] or found[2]).version
    except ValueError:
        return None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
