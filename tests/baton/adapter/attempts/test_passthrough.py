import asyncio
import json

import grpc
import pytest
from aiohttp import web

from baton.client import BatonError, Passthrough
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.mock_servers import reference
from tests.support.rigs.adapter_rig import chat, engines
from tests.support.rigs.server_rig import until

LIMITS = {"context_tokens": 1024, "max_sequences": 1}


async def test_the_body_and_a_streamed_reply_go_through_byte_for_byte(cluster):
    server = await cluster.add(mock.OpenAi(), **LIMITS)
    body = '{ "model": "mock", "stream": true, "max_tokens": 6,\n "tools": [{"x": 1.50}], '
    body += '"messages": [{"role": "user", "content": "é"}]}'
    request = Passthrough("/v1/chat/completions", body.encode())

    answer = await cluster.client.generate(passthrough=request).result()

    assert server.calls[0].raw == request.body
    assert answer.reply == (200, "text/event-stream; charset=utf-8", server.sent)
    assert answer.usage.output_tokens == 6


async def test_a_whole_reply_is_counted_by_its_usage(cluster):
    await cluster.add(mock.OpenAi(), **LIMITS)
    answer = await cluster.client.generate(passthrough=chat("hello")).result()
    (choice,) = json.loads(answer.reply.data)["choices"]
    assert choice["message"]["content"].encode() == bytes(reference(b"hello", 6))
    assert (answer.usage.prompt_tokens, answer.usage.output_tokens) == (5, 6)


@pytest.mark.parametrize(("status", "size"), [(400, 9), (404, 0), (422, 9), (200, 3 * 2**20)])
async def test_any_reply_comes_back_intact(cluster, status, size):
    server = await cluster.add(mock.OpenAi(), **LIMITS)

    async def reply(request, body):
        return web.Response(status=status, body=b"\xff" * size, content_type="a/b")

    server.failures = [reply]
    answer = await cluster.client.generate(passthrough=chat(stream=True)).result()
    assert answer.reply == (status, "a/b", b"\xff" * size)


async def test_it_yields_until_it_has_real_output_and_the_client_sees_one_reply(cluster):
    server = await cluster.add(mock.OpenAi(), **LIMITS)
    server.hold(b"slow", after=0)
    victim = cluster.client.generate(passthrough=chat("slow", stream=True), priority=10)
    await until(lambda: b"role" in server.sent)

    await cluster.client.generate(passthrough=chat("now"), priority=0).result()
    server.let_go()
    answer = await victim.result()

    assert answer.usage.preemptions == 1
    assert answer.reply.data.count(b"role") == 1
    assert server.sent.count(b"role") == 2 and server.sent.endswith(answer.reply.data)


async def test_it_does_not_yield_once_it_has_output(cluster):
    server = await cluster.add(mock.OpenAi(), **LIMITS)
    server.hold(b"slow", after=2)
    first = cluster.client.generate(passthrough=chat("slow", stream=True), priority=10)
    await first.read()
    urgent = cluster.client.generate(passthrough=chat("now"), priority=0)
    await cluster.rig.state(lambda model: model.waiting == 1, mock.MODEL)

    server.let_go()

    answer = await first.result()
    assert (answer.reply.data, answer.usage.preemptions) == (server.sent, 0)
    assert (await urgent.result()).reply.status == 200


async def test_an_error_in_the_stream_before_output_is_tried_again_unless_it_is_the_requests(
    cluster,
):
    server = await cluster.add(mock.OpenAi(), **LIMITS)
    role = {"choices": [{"delta": {"role": "assistant", "content": None}}]}
    server.failures = [mock.streams(server, role, {"error": {"code": c}}) for c in (503, 400)]
    answer = await cluster.client.generate(passthrough=chat(stream=True)).result()
    assert b'"code": 400' in answer.reply.data and b"503" not in answer.reply.data


@pytest.mark.parametrize(("kind", "adapter"), [(mock.Vllm, "sql"), (mock.Sglang, "mock:sql")])
async def test_models_and_adapters_are_named_as_the_server_names_them(cluster, kind, adapter):
    server = await cluster.add(kind(), served_model_name="public")
    for model in ("public", "sql"):
        for in_body in ("public", "sql"):  # which has no say
            await cluster.client.generate(passthrough=chat(model=in_body), model=model).result()
    assert [call.body["model"] for call in server.calls] == ["mock", "mock", adapter, adapter]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[1]", "JSON object"),
        (b'{"model": ', "JSON object"),
        (b'{"kv_transfer_params": {"do_remote_prefill": true}}', "kv_transfer_params"),
    ],
)
async def test_a_body_that_must_not_reach_the_server_is_refused(cluster, body, cause):
    server = await cluster.add(mock.Vllm())
    with pytest.raises(BatonError, match=cause) as caught:
        await cluster.client.generate(passthrough=Passthrough("/v1/completions", body)).result()
    assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert not server.calls


@pytest.mark.slow
async def test_a_call_that_urgent_ones_keep_restarting_becomes_overdue_and_finishes():
    async with engines(max_wait_s=0.2) as cluster:
        server = await cluster.add(mock.OpenAi(), **LIMITS)
        server.hold(b"slow", after=0)
        victim = cluster.client.generate(passthrough=chat("slow"), priority=10)

        async def is_kept():
            """Whether an urgent call has to wait for it."""
            await until(lambda: server.writing)
            urgent = cluster.client.generate(passthrough=chat("now"), priority=0)
            done, _ = await asyncio.wait([asyncio.ensure_future(urgent.result())], timeout=2)
            return not done

        await until(is_kept)
        server.let_go()
        assert (await victim.result()).usage.preemptions > 0
