"""How a worker process starts and ends."""

import signal
import socket
import sys

import grpc
import pytest

import prefill_worker
from baton.errors import StartupError
from baton.v1 import common_pb2
from tests.support.fakes.worker_script import ScriptedScheduler, batch, grant, place
from tests.support.rigs.server_rig import until
from worker_runtime.settings import WorkerSettings
from worker_runtime.toy import reference_answer
from worker_runtime.transfer.server import advertised_address


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted


async def leaving(scheduler, **settings):
    process = await scheduler.spawn("w", **settings)
    worker = await scheduler.joined("w")
    worker.order(place(1, b"hello"))
    await worker.run_batch((1, 0, 5))
    process.terminate()
    await worker.until(lambda: worker.leaving)
    return process, worker


async def test_after_sigterm_it_works_on_until_it_is_drained(scheduler):
    process, worker = await leaving(scheduler)
    worker.order(grant(1))
    assert await worker.answer(1) == reference_answer("hello", 8, ignore_eos=True)
    worker.drained()
    _, log = await process.communicate()
    assert process.returncode == 0
    assert b"w joined" in log
    assert b"Traceback" not in log


async def test_a_second_sigterm_ends_the_drain(scheduler):
    process, _ = await leaving(scheduler, drain_timeout_s=3600)
    process.terminate()
    assert await process.wait() == 0


async def test_a_drain_that_takes_too_long_is_given_up(scheduler):
    process, _ = await leaving(scheduler, drain_timeout_s=0.2)
    _, log = await process.communicate()
    assert (process.returncode, b"not drained after 0.2 s" in log) == (0, True)


async def test_sigint_does_not_wait_for_a_long_step(scheduler):
    process = await scheduler.spawn("w", toy_step_ms=600_000)
    worker = await scheduler.joined("w")
    worker.order(place(1, b"hello"))
    worker.order(grant(1), batch((1, 0, 5)))
    beats = worker.heartbeats
    await worker.until(lambda: worker.heartbeats > beats + 3)
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 0


async def test_sigterm_ends_a_worker_that_is_not_attached(scheduler):
    scheduler.refusals = [grpc.StatusCode.UNAVAILABLE] * 10_000
    process = await scheduler.spawn("w", drain_timeout_s=3600)
    await until(lambda: len(scheduler.refusals) < 10_000)
    process.terminate()
    assert await process.wait() == 0


async def test_an_operator_s_drain_ends_the_worker(scheduler):
    settings = WorkerSettings(model="toy", scheduler=scheduler.address, name="w")
    serving = scheduler.run(prefill_worker.serve(settings))
    worker = await scheduler.joined("w")
    assert worker.hello.role == common_pb2.ROLE_PREFILL
    worker.drained()
    assert await serving is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_tokens": 3}, r"--kv-tokens must be from one block \(16\)"),
        ({"profile": "nothing"}, "profile 'nothing'"),
        ({"model": "some/model"}, r"needs torch.*\[worker\]"),
    ],
)
async def test_it_says_why_it_cannot_start(scheduler, monkeypatch, settings, cause):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "worker_runtime.models.loader", raising=False)
    settings = {"model": "toy", "scheduler": scheduler.address, **settings}
    with pytest.raises(StartupError, match=cause):
        await prefill_worker.serve(WorkerSettings(**settings))


async def test_a_taken_kv_port_is_named(scheduler):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        settings = WorkerSettings(model="toy", scheduler=scheduler.address, kv_port=port)
        with pytest.raises(StartupError, match=f"127.0.0.1:{port}.*--kv-port"):
            await prefill_worker.serve(settings)


@pytest.mark.parametrize(
    ("host", "advertise", "address"),
    [
        ("::1", None, "[::1]:7"),
        ("0.0.0.0", None, f"{socket.gethostname()}:7"),
        ("0.0.0.0", "pod", "pod:7"),
        ("0.0.0.0", "pod:9", "pod:9"),
        ("::", "fd00::2", "[fd00::2]:7"),
        ("::", "[fd00::2]:9", "[fd00::2]:9"),
    ],
)
def test_the_advertised_address_is_one_that_peers_can_dial(host, advertise, address):
    assert advertised_address(host, 7, advertise) == address
