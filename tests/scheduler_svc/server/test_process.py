"""Starting, probing and stopping a scheduler, and what it keeps in memory."""

import asyncio
import gc
import socket
import tracemalloc

import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from baton.config.settings import SettingError
from baton.errors import StartupError
from scheduler_svc.core.state.entities import Request
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.settings import ModelEntry, ServerSettings
from tests.support.cluster import Cluster
from tests.support.collector import Collector
from tests.support.rigs.server_rig import Rig, ask, serving, until


async def test_ready_needs_the_expected_workers_once_and_a_whole_path_always():
    async with serving(expect_workers=3, lending=False) as rig:
        health = health_pb2_grpc.HealthStub(rig.channel())

        async def probes():
            names = ("", "baton.v1.WorkerService", "baton.v1.SchedulerService")
            answers = [await health.Check(health_pb2.HealthCheckRequest(service=n)) for n in names]
            serves = [answer.status == answer.SERVING for answer in answers]
            return [await rig.http_status("/healthz"), await rig.http_status("/readyz"), *serves]

        ready, unready = [200, 200, True, True, True], [200, 503, True, True, False]
        assert await probes() == unready
        await rig.worker("p", "prefill")
        await rig.worker("p", "prefill")
        first = await rig.worker("d0", "decode")
        assert await probes() == unready
        second = await rig.worker("d1", "decode")
        assert await probes() == ready
        second.call.cancel()
        await rig.state(lambda state: len(state.workers) == 2)
        assert await probes() == ready
        first.call.cancel()
        await rig.state(lambda state: len(state.workers) == 1)
        assert await probes() == unready


async def test_a_watch_of_a_model_agrees_with_a_check_as_its_worker_comes_and_goes():
    request = health_pb2.HealthCheckRequest(service="baton.v1.SchedulerService/echo")
    async with serving() as rig:
        health = health_pb2_grpc.HealthStub(rig.channel())
        watch = health.Watch(request)

        async def serves():
            status = await watch.read()
            assert status == await health.Check(request)
            return status.status == status.SERVING

        assert not await serves()
        worker = await rig.worker()
        assert await serves()
        worker.call.cancel()
        assert not await serves()
        watch.cancel()


async def test_a_watch_of_a_model_needs_a_key_as_a_check_does():
    request = health_pb2.HealthCheckRequest(service="baton.v1.SchedulerService/echo")
    async with serving(worker_key="a-key-that-is-long-enough") as rig:
        watch = health_pb2_grpc.HealthStub(rig.channel()).Watch(request)
        assert (await watch.code()).name == "UNAUTHENTICATED"


async def test_reflection_describes_the_services():
    questions = [{"list_services": ""}, {"file_containing_symbol": "baton.v1.SchedulerService"}]
    async with serving() as rig:
        stub = reflection_pb2_grpc.ServerReflectionStub(rig.channel())
        call = stub.ServerReflectionInfo(
            reflection_pb2.ServerReflectionRequest(**q) for q in questions
        )
        listing, file = [answer async for answer in call]
    names = {service.name for service in listing.list_services_response.service}
    assert names >= {"baton.v1.SchedulerService", "baton.v1.WorkerService", "grpc.health.v1.Health"}
    assert b"GenerateMany" in file.file_descriptor_response.file_descriptor_proto[0]


async def test_what_stops_a_start_is_said_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for values, complaint in [
            ({"port": port}, f"127.0.0.1:{port}: address already in use; change --port"),
            ({"http_port": port}, "address already in use; change --http-port"),
            ({"record_trace": str(tmp_path)}, "cannot write --record-trace"),
            ({"policy": "typo"}, "typo"),
        ]:
            with pytest.raises(StartupError, match=complaint):
                async with serving(**values):
                    pass


def test_an_alias_names_one_model():
    with pytest.raises(SettingError, match=r"models\.b\.aliases: 'a'"):
        ServerSettings(models={"a": ModelEntry(), "b": ModelEntry(aliases=("a",))})


async def test_sigterm_hands_requests_back_and_flushes_their_traces(tmp_path):
    with (
        Collector() as collector,
        Cluster(tmp_path, env=collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}) as cluster,
    ):
        await until(lambda: "listening" in cluster.scheduler.log(), timeout_s=120)
        assert cluster.address in cluster.scheduler.log()
        rig = Rig(int(cluster.address.rpartition(":")[2]), 0)
        worker = await rig.worker(max_sequences=1, steps=2)
        many = rig.many()
        handles = [await many.open(ask("abc"), tokens=2), await many.open(ask("waits"))]
        single = rig.stub.Generate(ask("waits too"))
        await single.read()
        assert await asyncio.to_thread(cluster.scheduler.stop) == 0
        codes = [(await many.result(handle)).code for handle in handles]
        codes += [(await many.status())[0], await single.code(), (await worker.status())[0]]
        await rig.close()
    assert codes == [StatusCode.UNAVAILABLE] * 5
    assert len(collector.spans) == 3
    assert "Traceback" not in cluster.scheduler.log()


async def test_ended_requests_are_freed_without_the_garbage_collector():
    def alive():
        return sum(type(each) in (ServerRequest, Request) for each in gc.get_objects())

    async with serving() as rig:
        await rig.worker("p", "prefill", max_sequences=4)
        await rig.worker("d", "decode", max_sequences=4)
        many, gone = rig.many(), rig.many()
        gc.collect()
        before = alive()
        gc.disable()
        try:
            kinds = [
                ask("ab", max_tokens=3),
                ask(b"ab", stop=["b"]),
                ask([999]),
                ask("a", top_k=-1),
            ]
            kinds += [ask("a", resume={"token_ids": [999]}), ask(b"a", max_tokens=2**30)]
            for handle in await many.start(*kinds * 30, timeout_ms=60_000):
                await many.result(handle)
            await many.result((await many.start(*[ask("a")] * 30, timeout_ms=20))[-1])
            await gone.start(*[ask("a")] * 30)
            await gone.open(ask("a"))
            gone.call.cancel()
            await rig.idle()
            assert alive() - before < 10  # the locals of a few waiting tasks
        finally:
            gc.enable()


async def test_a_waiting_request_takes_little_more_than_its_tokens():
    count, requests = 500, [ask([1] * 1000, max_tokens=9)] * 500
    async with serving(models={"echo": ModelEntry()}) as rig:
        many = rig.many()
        await many.open(requests[0])
        tasks = len(asyncio.all_tasks())
        tracemalloc.start()
        try:
            await many.start(*requests, timeout_ms=60_000)
            await rig.state(lambda state: state.waiting > count)
            taken_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert len(asyncio.all_tasks()) < tasks + 10
    assert 4000 < taken_bytes / count < 9000
