"""Finding the one address, of several, at which a scheduler answers."""

import asyncio
import contextlib
import socket
import struct

import pytest

from baton.client import AsyncClient, Tls
from baton.config.settings import SettingError
from baton.net.channels import check_address
from baton_cli.local.machine import reserve_port
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.app import running
from scheduler_svc.server.settings import ServerSettings
from tests.support.rigs.secured import Authority, outcome, tls_flags
from tests.support.rigs.server_rig import serving, until

HOST = "127.0.0.1"


class NameServer(asyncio.DatagramProtocol):
    """Gives any name these IPv4 addresses."""

    def __init__(self):
        self.hosts = []

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, query, sender):
        question = query[12 : query.index(0, 12) + 5]
        hosts = self.hosts if question.endswith(b"\0\1\0\1") else []
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
        record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        self.transport.sendto(header + question + answers, sender)


async def reaches(client):
    return await outcome(client.cluster()) == "OK"


async def test_a_list_leads_past_a_standby_and_a_frozen_leader():
    with socket.create_server((HOST, 0)) as frozen:
        async with serving() as rig:
            ports = (reserve_port(HOST, 0), frozen.getsockname()[1], rig.port)
            async with AsyncClient(" , ".join(f"{HOST}:{port}" for port in ports) + ",") as client:
                assert await reaches(client)


async def test_a_list_expects_its_first_host_or_the_given_name_in_the_certificate(tmp_path):
    authority = Authority(tmp_path)
    for name, expected in ((HOST, None), ("baton.test", "baton.test")):
        tls = authority.issue(name=name)
        settings = ServerSettings(port=0, http_port=0, **tls_flags(tls))
        async with running(settings, CoreSettings(), pytest.fail) as ports:
            address = f"{HOST}:{reserve_port(HOST, 0)},{HOST}:{ports.grpc}"
            trust = Tls(ca=tls.ca, server_name=expected)
            async with AsyncClient(address, tls=trust) as client:
                assert await outcome(client.cluster()) == "OK"


async def test_a_name_is_followed_through_a_rollout_to_new_addresses():
    loop = asyncio.get_running_loop()
    transport, names = await loop.create_datagram_endpoint(NameServer, (HOST, 0))
    port, dns_port = reserve_port(HOST, 0), transport.get_extra_info("sockname")[1]
    names.hosts = ["127.0.0.2", "127.0.0.3"]
    with contextlib.closing(transport):
        async with AsyncClient(f"dns://{HOST}:{dns_port}/baton.test:{port}") as client:
            async with serving(host="127.0.0.3", port=port):
                await until(lambda: reaches(client))
            names.hosts = ["127.0.0.4", "127.0.0.5"]
            async with serving(host="127.0.0.5", port=port):
                await until(lambda: reaches(client), timeout_s=20)  # gRPC's default takes 30


@pytest.mark.parametrize(
    "address",
    ["a:1,b:1", "127.0.0.1:1,127.0.0.2", "127.0.0.1:1,[::1]:1", "127.0.0.1:1,127.0.0.2:70000", ","],
)
def test_a_list_that_grpc_cannot_use_is_refused(address):
    with pytest.raises(SettingError, match="--scheduler is a list, so each entry must be IP:PORT"):
        check_address(address, "--scheduler")
