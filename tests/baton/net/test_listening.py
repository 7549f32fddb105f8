"""Binding a port, and the error when that fails."""

import socket

import grpc
import pytest

from baton.errors import StartupError
from baton.net.listening import listen, listen_grpc


async def test_a_taken_port_is_named_with_its_cause_and_its_flags():
    with listen("127.0.0.1", 0, "--port") as taken:
        port = taken.getsockname()[1]
        message = f"127.0.0.1:{port}: address already in use; change --kv-port or --kv-host"
        with pytest.raises(StartupError, match=message):
            listen_grpc(grpc.aio.server(), "127.0.0.1", port, None, False, "--kv-port", "--kv-host")


@pytest.mark.parametrize(
    ("families", "chosen"),
    [([socket.AF_INET6], socket.AF_INET6), ([socket.AF_INET6, socket.AF_INET], socket.AF_INET)],
)
def test_a_name_is_bound_by_ipv4_unless_it_has_only_ipv6(monkeypatch, families, chosen):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(each,) for each in families])
    monkeypatch.setattr(socket, "create_server", lambda _, family: family)
    assert listen("pod", 0, "--port") == chosen
