"""Binds the ports that Baton serves on. A port that cannot be bound is a StartupError."""

import os
import socket

import grpc

from baton.errors import StartupError
from baton.net.channels import add_port, join_address
from baton.net.tls import Certificates


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the one that set the port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number).lower() if number > 0 else "the host is unknown"
        address = join_address(host, port)
        raise StartupError(
            f"cannot listen on {address}: {cause}; change {flag} or --host"
        ) from None


def listen_grpc(
    server: grpc.aio.Server,
    host: str,
    port: int,
    certificates: Certificates | None = None,
    require_client_cert: bool = False,
) -> int:
    """Binds the server's --port, and returns its number."""
    listen(host, port, "--port").close()  # gRPC does not say why it cannot bind, so ask first
    address = join_address(host, port)
    try:
        return add_port(server, address, certificates, require_client_cert)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}; choose another --port") from None
