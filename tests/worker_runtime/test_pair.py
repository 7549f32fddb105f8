"""A prefill and a decode worker in one process."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import decode_worker.service
import prefill_worker.service
from baton.config.settings import SettingError
from baton.errors import StartupError
from baton.v1 import common_pb2
from tests.support.cluster import Cluster, wait_until
from tests.support.fakes.worker_script import ScriptedScheduler
from worker_runtime import pair
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import WorkerSettings
from worker_runtime.toy import reference_answer


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted


def serve(scheduler, **settings):
    settings = WorkerSettings(model="toy", scheduler=scheduler.address, **settings)
    roles = (role.service.service(settings) for role in (decode_worker, prefill_worker))
    return pair.serve(*roles, PairSettings())


def test_the_command_hands_an_answer_from_one_worker_to_the_other(tmp_path):
    with Cluster(tmp_path, lending=False) as cluster:
        process = cluster.add("pair", "gpu", kv_transport="local")

        def names():
            cluster.serving()
            return (
                "gpu-prefill-0 joined" in process.log() and "gpu-decode-0 joined" in process.log()
            )

        wait_until(names, "both to join")
        answer = cluster.client.generate("hello " * 20, max_tokens=9, ignore_eos=True).result()
        assert answer.token_ids == reference_answer("hello " * 20, 9, ignore_eos=True)
        assert answer.usage.preemptions == 0
        assert process.stop() == 0
        assert "Traceback" not in process.log()


async def test_it_ends_once_both_are_drained(scheduler):
    serving = scheduler.run(serve(scheduler, lending=False))
    prefill, decode = await scheduler.joined("prefill-0"), await scheduler.joined("decode-0")
    assert (prefill.hello.role, decode.hello.role) == (
        common_pb2.ROLE_PREFILL,
        common_pb2.ROLE_DECODE,
    )
    assert prefill.hello.abilities.no_lending and decode.hello.abilities.no_lending
    prefill.drained()
    beats = decode.heartbeats
    await decode.until(lambda: decode.heartbeats > beats + 2)
    assert not serving.done()
    decode.drained()
    assert await serving is None


async def test_when_one_cannot_start_neither_does(scheduler):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match="--kv-port"):
            await asyncio.wait_for(serve(scheduler, kv_port=port - 1), 60)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"kv_advertise": "pod:9"}, "a host alone"), ({"kv_port": 65535}, "below 65535")],
)
def test_settings_that_leave_no_second_port_are_refused(settings, cause):
    with pytest.raises(SettingError, match=cause):
        pair.own_settings(WorkerSettings(**settings), "decode")


def test_what_is_shared_loads_once_and_neither_goes_on_until_both_have_loaded():
    events, second_may_end = [], threading.Event()

    def own():
        events.append("own")
        if events.count("own") == 2:
            second_may_end.wait(60)
        return threading.get_ident()

    loader = pair.SerialLoader(lambda: events.append("shared") or {"decode": own, "prefill": own})
    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(loader.load, role) for role in ("decode", "prefill")]
        wait_until(lambda: len(events) == 3)
        early = [load for load in loads if load.done()]
        second_may_end.set()
    assert (events, early) == (["shared", "own", "own"], [])
    assert len({load.result() for load in loads}) == 2


def test_a_failed_load_is_not_tried_again_and_fails_both():
    tries = []

    def fail():
        tries.append(1)
        raise StartupError("no such model")

    loader = pair.SerialLoader(fail)
    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(loader.load, role) for role in ("decode", "prefill")]
    assert [str(load.exception()) for load in loads] == ["no such model"] * 2
    assert tries == [1]
