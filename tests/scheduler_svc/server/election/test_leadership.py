"""Schedulers that take turns, against a small fake of the Kubernetes API."""

import asyncio
import contextlib
import socket
from dataclasses import replace
from functools import partial

import aiohttp
import pytest
from grpc import StatusCode

from baton.client import AsyncClient
from baton.errors import StartupError
from baton_cli.local.machine import reserve_port
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server import LeaseSettings, ServerSettings, Source
from scheduler_svc.server.app import running
from scheduler_svc.server.election.elector import LeaderElector
from scheduler_svc.server.election.leadership import run_with_election
from scheduler_svc.server.election.lease import open_lease
from tests.support.cluster import HOST, Cluster
from tests.support.commands import baton
from tests.support.kube.lease_api import LEASE, TOKEN, LeaseApi, write_kubeconfig
from tests.support.rigs.secured import outcome
from tests.support.rigs.server_rig import Rig, ask, until


@pytest.fixture
def api(tmp_path):
    with LeaseApi(tmp_path) as api:
        yield api


def turns(kubeconfig, settings=None, source=None, **core):
    leasing = LeaseSettings(lease=LEASE, kubeconfig=kubeconfig)
    settings = settings or ServerSettings(port=0, http_port=0)
    serving = partial(running, crash=pytest.fail)
    return run_with_election(settings, CoreSettings(**core), source, leasing, serving)


class Scheduler(Rig):
    """One in this process. `file` is what its YAML file would say now."""

    def __init__(self, api):
        super().__init__(reserve_port(HOST, 0), reserve_port(HOST, 0))
        self.address = f"{HOST}:{self.port}"
        self.file = ServerSettings(port=self.port, http_port=self.http_port, worker_timeout_s=60)
        source = Source(api.kubeconfig, lambda: (self.file, CoreSettings()))
        self.task = asyncio.create_task(turns(api.kubeconfig, self.file, source))

    async def get(self, path):
        """A probe that connects just as the port changes hands gets no answer."""
        assert not self.task.done(), self.task.result()
        url = f"http://{HOST}:{self.http_port}{path}"
        with contextlib.suppress(aiohttp.ClientConnectionError, TimeoutError):
            async with asyncio.timeout(5), aiohttp.request("GET", url) as response:
                return response.status, await response.text()

    async def stands_by(self):
        return await self.get("/readyz") == (503, "standing by\n")

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()
        await self.stop()


async def test_an_answer_goes_on_at_the_standby_when_the_leader_stops(api):
    async with Scheduler(api) as first:
        await until(first.listens)
        async with Scheduler(api) as second:
            await until(second.stands_by)
            assert await second.get("/healthz") == (200, "ok\n") and not second.listens()
            assert "\nbaton_standby 1\n" in (await second.get("/metrics"))[1]
            await first.worker(steps=3)
            async with AsyncClient(f"{second.address}, {first.address}") as client:
                stream = client.generate("abcd", max_tokens=8)
                await stream.read()
                holder = api.holder
                await first.stop()
                assert api.holder != holder
                await until(second.listens)
                await second.worker()
                assert (await stream.result()).text == "abcdabcd"
            assert api.stored["spec"]["leaseTransitions"] == 1
    assert api.holder == ""


async def test_a_leader_whose_lease_is_taken_stands_by_and_later_leads_with_new_keys(api, caplog):
    async with Scheduler(api) as scheduler:
        await until(scheduler.listens)
        worker, many = await scheduler.worker(steps=2), scheduler.many()
        handle = await many.open(ask("abc"), tokens=2)
        api.give_to("another\nline")
        assert (await many.result(handle)).code is StatusCode.UNAVAILABLE
        assert (await worker.status())[0] is StatusCode.UNAVAILABLE
        await until(scheduler.stands_by)
        assert not scheduler.listens()
        assert "lost the lease, as another line has taken it" in caplog.text

        scheduler.file = replace(scheduler.file, operator_key="new")
        api.give_to("")
        await until(scheduler.listens)
        async with AsyncClient(scheduler.address) as client:
            assert "UNAUTHENTICATED" in await outcome(client.cluster())


async def test_no_probe_is_answered_until_the_lease_can_be_read(api, caplog):
    api.broken = True
    async with Scheduler(api) as scheduler:
        await until(lambda: api.calls >= 2)
        assert await scheduler.get("/healthz") is None
        api.broken = False
        await until(scheduler.listens)
        assert await scheduler.models() == {}
    assert caplog.text.count("cannot use the lease test/baton: etcd is down") == 1


async def test_a_leader_that_wakes_from_a_freeze_orders_nothing(api, tmp_path):
    leasing = {"lease": LEASE, "kubeconfig": api.kubeconfig, "lease_duration_s": 4}
    with Cluster(tmp_path, **leasing) as cluster:
        await until(lambda: "listening" in cluster.scheduler.log(), timeout_s=120)
        rig = Rig(int(cluster.address.rpartition(":")[2]), 0)
        worker, many = await rig.worker(), rig.many()
        await many.run(ask("before", max_tokens=1))
        await rig.idle()
        orders = len(worker.orders)
        cluster.scheduler.freeze()
        async with open_lease(LeaseSettings(**leasing)) as lease:
            successor = LeaderElector(lease)
            await successor.enter()
            await many.start(ask("meanwhile"))
            await successor.win()
        cluster.scheduler.thaw()
        assert (await worker.status())[0] is StatusCode.UNAVAILABLE
        assert (await many.status())[0] is StatusCode.UNAVAILABLE
        assert len(worker.orders) == orders
        await until(lambda: "standing by" in cluster.scheduler.log())
        assert await asyncio.to_thread(cluster.scheduler.stop) == 0
        await rig.close()
    assert "Traceback" not in cluster.scheduler.log()


async def test_a_standby_finds_its_own_faults_before_it_is_needed(api, tmp_path):
    api.give_to("another")
    stranger = write_kubeconfig(tmp_path / "stranger", api.url, "wrong")
    keyless = ServerSettings(http_port=0, worker_key_file=tmp_path / "none")
    taken = ServerSettings(http_port=api.server_port)
    recording = ServerSettings(http_port=0, record_trace=str(tmp_path / "none/trace"))
    for start, complaint in [
        (partial(turns, api.kubeconfig, recording), "cannot write --record-trace"),
        (partial(turns, stranger), r"\(leases is forbidden\); .* needs get, create and update"),
        (partial(turns, api.kubeconfig, policy="typo"), "typo"),
        (partial(turns, api.kubeconfig, keyless), "cannot read the file of --worker-key"),
        (partial(turns, api.kubeconfig, taken), "already in use; change --http-port"),
    ]:
        with pytest.raises(StartupError, match=complaint):
            await start()
    assert api.holder == "another"


async def test_a_standby_says_that_it_cannot_use_its_otel_variables(api, monkeypatch, caplog):
    api.give_to("another")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://[::1")
    task = asyncio.create_task(turns(api.kubeconfig))
    await until(lambda: api.calls)
    assert "exporting no traces" in caplog.text and not task.done()
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (None, "No such file or directory"),
        (lambda _: "", "Expected key current-context"),
        (lambda text: text.replace(TOKEN, f"{TOKEN}: a: b"), r"line \d+ is not valid YAML"),
        (lambda text: text.replace("server:", "sever:"), "its cluster has no server"),
        (lambda text: text.replace("  user:\n", "  usr:\n"), "Expected key user"),
    ],
)
async def test_a_bad_kubeconfig_is_named_and_not_quoted(api, tmp_path, damage, complaint):
    path = tmp_path / "damaged"
    if damage:
        path.write_text(damage(api.kubeconfig.read_text()))
    with pytest.raises(StartupError, match=f"cannot use --kubeconfig .*{complaint}") as raised:
        async with open_lease(LeaseSettings(lease=LEASE, kubeconfig=path)):
            pass
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_kubeconfig_saved_on_windows_reads_the_same(api, encoding):
    api.give_to("another")
    api.kubeconfig.write_text(api.kubeconfig.read_text(), encoding, newline="\r\n")
    async with open_lease(LeaseSettings(lease=LEASE, kubeconfig=api.kubeconfig)) as lease:
        assert (await lease.read()).holder == "another"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--lease test/baton", "--lease needs exactly one of --in-cluster and --kubeconfig"),
        ("--lease baton --kubeconfig none", "--lease must be NAMESPACE/NAME"),
        ("--lease test/../secrets --kubeconfig none", "--lease must be NAMESPACE/NAME"),
        ("--kubeconfig none", "need --lease"),
    ],
)
def test_lease_flags_that_do_not_add_up_are_refused(flags, complaint):
    done = baton("scheduler", *flags.split())
    assert done.status == 2 and complaint in done.err
