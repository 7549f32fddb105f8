"""The anthropic package before a gateway: keys, scheduling, errors, models and engines."""

import asyncio
import contextlib
import json

import anthropic
import pytest
from aiohttp import web
from grpc import StatusCode

from baton.gateway.pipeline import generation
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.adapter_rig import engines
from tests.support.rigs.gateway_rig import HI, gateway
from tests.support.rigs.secured import ACME, KEYS, configured
from tests.support.rigs.server_rig import serving

MESSAGES = "/v1/messages"
ASK = {"model": "own", "max_tokens": 8, "messages": HI}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
ADD = {"name": "add", "input_schema": {"type": "object"}}


def sdk(caller, **key):
    return anthropic.AsyncAnthropic(base_url=caller.url, max_retries=0, **key or {"api_key": "k"})


@contextlib.asynccontextmanager
async def client_of(rig):
    async with gateway(f"127.0.0.1:{rig.port}") as caller, sdk(caller) as client:
        yield client


@pytest.fixture
async def client(caller):
    async with sdk(caller) as client:
        yield client


async def final(client, stream, **fields):
    if not stream:
        return await client.messages.create(**fields)
    async with client.messages.stream(**fields) as events:
        return await events.get_final_message()


async def test_batons_fields_and_headers_schedule_a_message(client, scheduler):
    body = {"priority": 3, "ttft_slo_ms": 250}
    call = asyncio.create_task(
        client.beta.messages.create(
            **ASK,
            betas=["some-beta"],
            service_tier="standard_only",
            extra_body=body,
            extra_headers={"X-Baton-Tenant": "t"},
        )
    )
    start = await scheduler.accept()
    scheduler.emit(start, [1], "Hello")
    scheduler.end(start)
    message, request = await call, start.request
    assert (request.priority, request.tenant, request.ttft_slo_ms) == (3, "t", 250)
    assert message.id == message._request_id == request.request_id
    assert (message.id[:4], message.content[0].text) == ("msg_", "Hello")


@pytest.mark.parametrize(
    "code, status, kind",
    [
        (StatusCode.INVALID_ARGUMENT, 400, "invalid_request_error"),
        (StatusCode.PERMISSION_DENIED, 403, "permission_error"),
        (StatusCode.NOT_FOUND, 404, "not_found_error"),
        (StatusCode.RESOURCE_EXHAUSTED, 429, "rate_limit_error"),
        (StatusCode.INTERNAL, 500, "api_error"),
        (StatusCode.DEADLINE_EXCEEDED, 504, "timeout_error"),
    ],
)
async def test_a_refusal_has_anthropics_status_and_shape(client, scheduler, code, status, kind):
    call = asyncio.create_task(final(client, True, **ASK))
    start = await scheduler.accept()
    scheduler.end(start, code, message="why", retry_after_ms=500)
    with pytest.raises(anthropic.APIStatusError) as refusal:
        await call
    error = refusal.value
    assert (error.status_code, error.body["error"]) == (status, {"type": kind, "message": "why"})
    assert (error.body["type"], error.body["request_id"]) == ("error", error.request_id)


async def test_with_no_scheduler_it_is_overloaded(client, scheduler):
    await scheduler.stop()
    with pytest.raises(anthropic.OverloadedError) as refusal:
        await client.messages.create(**ASK)
    assert refusal.value.body["error"]["type"] == "overloaded_error"
    assert refusal.value.response.headers["Retry-After"] == "1"


async def test_a_failure_in_a_stream_is_an_error_event(client, scheduler):
    call = asyncio.create_task(client.messages.create(**ASK, stream=True))
    start = await scheduler.accept()
    scheduler.emit(start, [1], "Hel")
    events, kinds = await call, []
    scheduler.end(start, StatusCode.INTERNAL, message="why")
    with pytest.raises(anthropic.APIStatusError) as failure:
        async for event in events:
            kinds.append(event.type)
    assert kinds == ["message_start", "content_block_start", "content_block_delta"]
    assert failure.value.body["error"] == {"type": "api_error", "message": "why"}


async def test_a_stream_that_waits_is_pinged(caller, scheduler, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    sending = caller.session.post(caller.url + MESSAGES, json=ASK | {"stream": True})
    call = asyncio.ensure_future(sending)
    await scheduler.accept()
    async with await call as response:
        ping = await response.content.readuntil(b"\n\n")
    assert ping == b'event: ping\ndata: {"type":"ping"}\n\n'


@pytest.mark.parametrize(
    "path, body, status, words",
    [
        (MESSAGES, b"{", 400, "the body is not JSON"),
        (MESSAGES, ASK | {"stop_sequences": ["x"] * 99}, 400, "stop_sequences "),
        (
            MESSAGES,
            ASK | {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
            400,
            "output_config.format is not supported",
        ),
        (
            MESSAGES,
            ASK | {"system": "S", "messages": [{"role": "user", "content": [PNG]}]},
            400,
            "messages.0.content.0.type 'image' is not supported: this model's workers read only",
        ),
        (f"{MESSAGES}/count_tokens", ASK | {"model": "other"}, 404, "model 'other' is unknown"),
        (f"{MESSAGES}/batches", {}, 404, "there is no POST /v1/messages/batches"),
    ],
)
async def test_the_gateways_refusals_use_this_apis_names(caller, path, body, status, words):
    got = await caller.post(path, body)
    assert (got.status, got.json["type"]) == (status, "error")
    assert got.error["message"].startswith(words), got.error


async def test_a_key_is_taken_from_either_header(tmp_path):
    async with configured(tmp_path, **KEYS) as rig, gateway(f"127.0.0.1:{rig.port}") as caller:
        await rig.worker()
        ask = ASK | {"model": hello().model.name}
        both = {"auth_token": ACME, "default_headers": {"X-Api-Key": "another's"}}
        for key in ({"api_key": ACME}, {"auth_token": ACME}, both):
            async with sdk(caller, **key) as client:
                assert (await client.messages.create(**ask)).usage.output_tokens == 8
                assert [model.id async for model in client.models.list()] == [ask["model"]]
        async with sdk(caller, api_key="wrong") as client:
            for call in (client.messages.create(**ask), client.models.list()):
                with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refusal:
                    await call
                assert refusal.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_context_ends_a_long_answer_and_refuses_a_long_prompt(stream):
    async with serving() as rig, client_of(rig) as client:
        greeting = hello()
        greeting.model.context_tokens = 64
        rig.attach(greeting)
        await rig.state(lambda model: model.ready)
        ask = {"model": greeting.model.name, "messages": HI}
        message = await final(client, stream, **ask, max_tokens=1000)
        assert message.stop_reason == "model_context_window_exceeded"
        assert message.usage.input_tokens + message.usage.output_tokens == 64

        ask["messages"] = [{"role": "user", "content": "a" * 80}]
        count = (await client.messages.count_tokens(**ask)).input_tokens
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await final(client, stream, **ask, max_tokens=1000)
        words = f"prompt is too long: {count} tokens > 63 maximum"
        assert refusal.value.body["error"]["message"] == words


async def test_models_are_listed_in_pages_for_anthropics_clients_only(caller, client):
    names = [card["id"] for card in (await caller.get("/v1/models")).json["data"]]
    assert [model.id async for model in client.models.list(limit=4)] == names and len(names) == 6
    earlier = await client.models.list(before_id=names[3], limit=2)
    assert ([model.id for model in earlier.data], earlier.has_more) == (names[1:3], True)
    model = anthropic.types.ModelInfo.model_validate(
        (await client.models.retrieve("own")).to_dict()
    )
    assert (model.id, model.max_input_tokens) == ("own", 8192)
    with pytest.raises(anthropic.NotFoundError):
        await client.models.retrieve("other")
    for query in ({"limit": 0}, {"after_id": "other"}):
        with pytest.raises(anthropic.BadRequestError):
            await client.models.list(**query)


def answers(server, deltas, finish_reason):
    """A handler for the server's next call, streamed or not. Each delta has one field."""
    usage = {"prompt_tokens": 50, "completion_tokens": 7}
    usage["prompt_tokens_details"] = {"cached_tokens": 32}
    ending = {"finish_reason": finish_reason, "stop_reason": "END"}

    async def handler(request, body):
        if not body.get("stream"):
            message = {name: value for delta in deltas for name, value in delta.items()}
            return web.json_response({"choices": [{"message": message} | ending], "usage": usage})
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks += [{"choices": [{"delta": {}} | ending]}, {"choices": [], "usage": usage}]
        return await mock.streams(server, *chunks)(request, body)

    return handler


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_loop_with_an_image_passes_through_an_engine(stream):
    call = {"index": 0, "id": "c1", "function": {"name": "add", "arguments": '{"a": 1}'}}
    async with engines() as cluster, client_of(cluster.rig) as client:
        server = await cluster.add(mock.OpenAi(), context_tokens=8192, max_sequences=4)
        server.failures = [
            answers(server, [{"reasoning": "Hm."}, {"tool_calls": [call]}], "tool_calls"),
            answers(server, [{"content": "One."}], "stop"),
        ]
        ask = {"model": mock.MODEL, "max_tokens": 99, "tools": [ADD], "stop_sequences": ["END"]}
        first = await final(client, stream, **ask, messages=HI)
        thought, use = first.content
        assert (thought.thinking, use.input, first.stop_reason) == ("Hm.", {"a": 1}, "tool_use")
        assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (18, 32)

        result = {"type": "tool_result", "tool_use_id": use.id, "content": [PNG]}
        turns = [{"role": "assistant", "content": first.content}]
        turns.append({"role": "user", "content": [result]})
        last = await final(client, stream, **ask, messages=[*HI, *turns])
        assert (last.content[0].text, last.stop_sequence) == ("One.", "END")
        _, asking, answering, showing = server.calls[-1].body["messages"]
        assert json.loads(asking["tool_calls"][0]["function"]["arguments"]) == {"a": 1}
        assert (answering["tool_call_id"], showing["content"][0]["type"]) == ("c1", "image_url")
