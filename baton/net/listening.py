"""Binds the ports that Baton serves on. A port that cannot be bound is a StartupError."""

import os
import socket

import grpc

from baton.errors import StartupError
from baton.net.channels import join_address
from baton.net.tls import Certificates


def listen(host: str, port: int, port_flag: str, host_flag: str = "--host") -> socket.socket:
    """The flags are those that an error tells the user to change."""
    try:
        found = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)
        family = min(family for family, *_ in found)  # IPv4, if the host has both
        return socket.create_server((host, port), family=family)
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number).lower() if number > 0 else "the host is unknown"
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause}; "
            f"change {port_flag} or {host_flag}"
        ) from None


def listen_grpc(
    server: grpc.aio.Server,
    host: str,
    port: int,
    certificates: Certificates | None = None,
    require_client_cert: bool = False,
    port_flag: str = "--port",
    host_flag: str = "--host",
) -> int:
    """Binds the server's port, and returns its number."""
    listen(host, port, port_flag, host_flag).close()  # gRPC does not say why it cannot bind
    address = join_address(host, port)
    try:
        if certificates is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, certificates.for_server(require_client_cert))
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}; choose another {port_flag}") from None
