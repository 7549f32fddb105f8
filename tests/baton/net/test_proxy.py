"""Traffic within the machine never goes by a proxy."""

import asyncio
import socketserver
import threading

import pytest

from baton.client import Client
from baton.net import proxy as rules
from baton.telemetry.tracing import Span, Tracing
from scheduler_svc.server import LeaseSettings
from scheduler_svc.server.election.lease import open_lease
from tests.support.collector import Collector
from tests.support.fakes import mock_servers as mock
from tests.support.kube.lease_api import LEASE, LeaseApi
from tests.support.rigs.adapter_rig import engines
from tests.support.rigs.gateway_rig import TEXT, gateway
from tests.support.rigs.server_rig import until


@pytest.fixture
def proxied(monkeypatch):
    """Sets a proxy that serves nobody. Gives the first line of each request that it gets."""
    lines = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            lines.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        for name in ("grpc_proxy", "https_proxy", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield lines
        server.shutdown()


def export_to(collector, monkeypatch):
    for name, value in (collector.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "700"}).items():
        monkeypatch.setenv(name, value)
    tracing = Tracing("test")
    tracing.export(lambda: [Span("root", tracing.begin("root"), 0, 1, {})])
    tracing.close(30)


@pytest.mark.parametrize(
    "form",
    ["{}:1", "dns:///{}:1", "dns:{}:1", "dns://127.0.0.1:53/{}:1", "https://me:pw@{}/v1/traces"],
)
def test_every_spelling_of_this_machine_is_known(proxied, form):
    local = ["127.0.0.1", "127.8.9.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0", "[::]"]
    local += ["localhost", "LocalHost.", "api.localhost"]
    hosts = [*local, "192.0.2.1", "[2001:db8::1]"]
    assert [host for host in hosts if rules.must_bypass_proxy(form.format(host))] == local


def test_a_list_of_addresses_is_known_too(proxied):
    assert rules.must_bypass_proxy("ipv4:127.0.0.1:1,127.0.0.2:1")
    assert rules.must_bypass_proxy("ipv6:[::1]:1,[::1]:2")


async def test_a_request_crosses_gateway_scheduler_and_engine_directly(proxied):
    async with engines() as cluster:
        cluster.adapt((await cluster.start(mock.Vllm())).url)
        await until(cluster.client.is_ready)
        address = f"localhost:{cluster.rig.port}"
        async with gateway(address) as caller:
            got = await caller.post(TEXT, {"model": mock.MODEL, "prompt": "go", "max_tokens": 2})
        with Client(address) as client:
            assert await asyncio.to_thread(client.is_ready)
    assert (got.status, proxied) == (200, [])


async def test_the_lease_is_read_directly(proxied, tmp_path):
    with LeaseApi(tmp_path) as api:
        api.give_to("another")
        async with open_lease(LeaseSettings(lease=LEASE, kubeconfig=api.kubeconfig)) as lease:
            assert ((await lease.read()).holder, proxied) == ("another", [])


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_only_a_collector_on_another_machine_is_reached_by_the_proxy(
    proxied, monkeypatch, protocol
):
    with Collector(protocol) as collector:
        export_to(collector, monkeypatch)
        assert (len(collector.spans), proxied) == (1, [])
        monkeypatch.setattr(rules, "_is_local", lambda host: False)
        export_to(collector, monkeypatch)
    assert len(collector.spans) == 1 and proxied
