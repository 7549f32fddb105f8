import asyncio

import grpc
import pytest

from baton.adapter.attempts import runner
from baton.adapter.worker import Worker
from baton.client import BatonError
from scheduler_svc.core.tuning import FATAL_DEATHS
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.mock_servers import reference
from tests.support.rigs.adapter_rig import chat, read_tokens
from tests.support.rigs.server_rig import until


async def die(server):
    await server.stop()


async def freeze(server):
    server.frozen = True


async def stall(server):
    """Its health route still answers."""
    server.broken = lambda *_: asyncio.Future()


@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        (die, {}),
        (freeze, {"health_timeout_s": 0.5}),
        (stall, {"health_timeout_s": 0.5, "silence_timeout_s": 0.5}),
    ],
)
async def test_an_answer_goes_on_elsewhere_when_its_server_fails(cluster, fault, flags):
    first = await cluster.add(mock.Vllm(), "first", **flags)
    first.hold(b"go", after=4)
    stream = cluster.client.generate("go", max_tokens=10)
    await read_tokens(stream, 4)
    await fault(first)
    second = await cluster.add(mock.Vllm(), "second")

    assert (await stream.result()).token_ids == reference(b"go", 10)
    assert second.calls[0].body["max_tokens"] == 6
    await cluster.gone("first")


async def test_a_request_waits_through_outages_of_the_only_server(cluster, monkeypatch):
    orders, deliver = [], Worker.deliver
    monkeypatch.setattr(Worker, "deliver", lambda *args: (orders.append(args), deliver(*args)))
    server = await cluster.add(mock.Llama())
    server.hold(b"go", after=2)
    stream = cluster.client.generate("go", max_tokens=10)
    for outage in range(1, 4):
        await read_tokens(stream, 2)
        await server.stop()
        await cluster.gone()
        server.hold(b"go", after=2 * outage + 2)
        await server.start()
    server.let_go()
    assert (await stream.result()).token_ids == reference(b"go", 10)
    assert len(orders) < 12, "it must not go back and forth while the adapter leaves"


@pytest.mark.parametrize("status", [401, 404, 500, 503])
async def test_a_server_that_fails_everything_is_left_and_fails_no_request(cluster, status):
    server = await cluster.add(mock.Vllm())
    server.broken = mock.error(status)
    tokens = cluster.client.generate("go", max_tokens=3)
    relayed = cluster.client.generate(passthrough=chat())
    await cluster.gone()

    server.broken = None

    assert (await tokens.result()).token_ids == reference(b"go", 3)
    assert (await relayed.result()).reply.status == 200


async def test_a_request_that_alone_breaks_the_server_is_given_up(cluster):
    server = await cluster.add(mock.Vllm())
    server.failures = [mock.error(500, "oops")] * 2 * runner.MAX_FAILURES
    with pytest.raises(BatonError, match="HTTP 500") as caught:
        await cluster.client.generate("go").result()
    relayed = await cluster.client.generate(passthrough=chat()).result()

    assert caught.value.code is grpc.StatusCode.INTERNAL
    assert relayed.reply.status == 500 and b"oops" in relayed.reply.data
    assert len(server.calls) == 2 * runner.MAX_FAILURES


async def test_a_request_that_brings_down_every_server_that_runs_it_is_given_up(cluster):
    server = await cluster.add(mock.Vllm())
    server.hold(b"poison", after=0)
    result = asyncio.ensure_future(cluster.client.generate("poison").result())
    for death in range(1, FATAL_DEATHS + 1):
        await until(lambda: len(server.calls) >= death)  # noqa: B023
        await server.stop()
        await cluster.gone()
        await server.start()
    with pytest.raises(BatonError, match="workers in a row died while running it"):
        await result


async def test_a_busy_server_or_a_broken_stream_only_delays_a_request(cluster):
    server = await cluster.add(mock.Vllm())
    first = {"choices": [{"token_ids": reference(b"go", 1)}]}
    server.failures = [
        *[mock.error(429), mock.error(503)] * 2,
        mock.streams(server, {"choices": [{"finish_reason": "abort"}]}),
        mock.streams(server, first),
        mock.streams(server, {"choices": [{"token_ids": [9999]}]}),
    ]
    answer = await cluster.client.generate("go", max_tokens=5).result()
    assert answer.token_ids == reference(b"go", 5)
    assert len(server.calls) == 8


async def test_a_busy_server_is_not_asked_again_before_the_pause_is_over(cluster, monkeypatch):
    monkeypatch.setattr(runner, "RETRY_DELAY_S", 3600)
    server = await cluster.add(mock.Vllm())
    server.failures = [mock.error(429)]
    turned_away = cluster.client.generate("turned away", max_tokens=1)
    await until(lambda: server.calls)
    for _ in range(5):
        await cluster.client.generate("go", max_tokens=1).result()
    assert len(server.calls) == 6
    turned_away.cancel()


async def test_a_relayed_reply_that_is_cut_off_is_aborted(cluster):
    server = await cluster.add(mock.Vllm())
    server.hold(b"slow", after=2)
    stream = cluster.client.generate(passthrough=chat("slow", stream=True))
    await stream.read()
    await server.stop()
    with pytest.raises(BatonError) as caught:
        await stream.result()
    assert caught.value.code is grpc.StatusCode.ABORTED


async def test_an_adapter_that_is_stopping_does_not_wait_for_its_server(cluster):
    server = await cluster.add(mock.Vllm())
    server.hold(b"go", after=1)
    await read_tokens(stream := cluster.client.generate("go"), 1)
    assert cluster.shutdown.connections[0].leave()
    await server.stop()
    await asyncio.wait_for(cluster.tasks["engine"], 30)
    stream.cancel()


async def test_an_adapter_that_an_operator_drains_ends(cluster):
    await cluster.add(mock.Vllm())
    await cluster.client.drain("engine")
    await asyncio.wait_for(cluster.tasks["engine"], 30)


async def test_an_engine_that_hangs_behind_a_healthy_http_server_is_left(cluster):
    """With the default --silence-timeout-s, and no request that fails."""
    first = await cluster.add(mock.Vllm(), "first", health_timeout_s=1)
    first.hold(b"go", after=4)
    stream = cluster.client.generate("go", max_tokens=10)
    await read_tokens(stream, 4)
    first.hung = True
    await cluster.add(mock.Vllm(), "second")
    await cluster.gone("first")
    assert (await stream.result()).token_ids == reference(b"go", 10)
