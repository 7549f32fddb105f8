"""What callers get back, from a scheduler that the test plays."""

import asyncio
import math

import openai
import pytest
from grpc import StatusCode
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from baton.gateway.pipeline import generation
from baton.v1 import scheduler_pb2 as pb
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT

# The openai package marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def emit(scheduler, start, piece, text):
    chosen = {"token_id": 1, "logprob": -0.5, "piece": piece}
    other = {"token_id": 2, "logprob": -math.inf, "piece": b"z"}
    extra = pb.Extra(handle=start.handle, logprobs=[{"chosen": chosen, "top": [other]}])
    scheduler.emit(start, [1], text, extras=[extra])


async def answered(caller, scheduler, path, body):
    """The answer is an é in two tokens, and a quote."""
    call = asyncio.create_task(caller.post(path, body))
    start = await scheduler.accept()
    for piece, text in [(b"\xc3", ""), (b"\xa9", "é"), (b'"', '"')]:
        emit(scheduler, start, piece, text)
    usage = pb.Usage(prompt_tokens=5, output_tokens=3, cached_tokens=4)
    scheduler.end(start, finish_reason=pb.FINISH_REASON_LENGTH, usage=usage)
    return await call


async def test_a_chat_fits_the_schema_of_the_openai_package(caller, scheduler):
    got = await answered(caller, scheduler, CHAT, {"messages": HI, "logprobs": True})
    reply = ChatCompletion.model_validate(got.json)
    (choice,) = reply.choices
    assert (reply.model, choice.message.content, choice.finish_reason) == ("own", 'é"', "length")
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (8, 4)
    assert [(each.token, each.bytes) for each in choice.logprobs.content] == [
        ("bytes:\\xc3", [0xC3]),
        ("bytes:\\xa9", [0xA9]),
        ('"', [34]),
    ]
    assert choice.logprobs.content[0].top_logprobs[0].logprob == -9999
    assert (reply.id, reply.trace_id) == (got.headers["X-Request-Id"], got.headers["X-Trace-Id"])


async def test_a_streamed_chat_has_its_role_first_and_its_usage_last(caller, scheduler):
    body = {"messages": HI, "logprobs": True, "stream": True}
    got = await answered(
        caller, scheduler, CHAT, body | {"stream_options": {"include_usage": True}}
    )
    assert (got.headers["Content-Type"], got.events[-1]) == ("text/event-stream", "[DONE]")
    *chunks, last = map(ChatCompletionChunk.model_validate, got.events[:-1])
    choices = [chunk.choices[0] for chunk in chunks]
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    assert "".join(choice.delta.content or "" for choice in choices) == 'é"'
    assert sum(len(choice.logprobs.content) for choice in choices if choice.logprobs) == 3
    assert (last.choices, last.usage.completion_tokens) == ([], 3)
    plain = await answered(caller, scheduler, CHAT, body)
    assert not any("usage" in event for event in plain.events[:-1])


async def test_a_completion_has_the_older_shape_of_logprobs(caller, scheduler):
    got = await answered(caller, scheduler, TEXT, {"prompt": "a", "logprobs": 1})
    logprobs = Completion.model_validate(got.json).choices[0].logprobs
    assert (logprobs.text_offset, logprobs.token_logprobs) == ([0, 0, 1], [-0.5] * 3)
    assert logprobs.top_logprobs[2] == {"z": -9999, '"': -0.5}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_shed_from_the_queue_gets_429_with_its_ids(caller, scheduler, stream):
    call = asyncio.create_task(
        caller.sdk.completions.create(model="own", prompt="a", stream=stream)
    )
    start = await scheduler.accept()
    scheduler.end(start, StatusCode.RESOURCE_EXHAUSTED, message="full", retry_after_ms=1500)
    with pytest.raises(openai.RateLimitError) as caught:
        await call
    error = caught.value
    assert error.response.headers["Retry-After"] == "2"
    assert error.request_id == error.body["request_id"] == start.request.request_id
    assert (error.body["message"], error.body["trace_id"]) == ("full", "ab" * 16)


async def test_each_failure_has_its_status(caller, scheduler):
    for code, status in [
        (StatusCode.NOT_FOUND, 404),
        (StatusCode.ALREADY_EXISTS, 409),
        (StatusCode.RESOURCE_EXHAUSTED, 413),  # with no hint of when to retry
        (StatusCode.CANCELLED, 499),
        (StatusCode.INTERNAL, 500),
        (StatusCode.ABORTED, 502),
        (StatusCode.DEADLINE_EXCEEDED, 504),
    ]:
        call = asyncio.create_task(caller.post(TEXT, {"prompt": "a"}))
        scheduler.end(await scheduler.accept(), code)
        assert (await call).status == status
    for path in ("/v1/moderations", "/v1/completions%0A"):
        got = await caller.post(path, {})
        assert (got.status, got.error["code"]) == (404, "unknown_url")
        assert got.error["trace_id"] == got.headers["X-Trace-Id"]


async def test_a_failure_in_a_stream_is_raised_and_cancels_the_other_choices(caller, scheduler):
    create = caller.sdk.completions.create(model="own", prompt="a", n=2, stream=True)
    call = asyncio.create_task(create)
    one, two = await scheduler.accept(), await scheduler.accept()
    scheduler.emit(two, [1], "x")
    stream = await call
    assert (await anext(stream)).choices[0].index == 1
    scheduler.end(two, StatusCode.ABORTED, message="its weights are gone")
    with pytest.raises(openai.APIError, match="its weights are gone"):
        await anext(stream)
    assert await scheduler.cancels.get() == one.handle


@pytest.mark.parametrize("when", ["whole", "queued", "streaming"])
async def test_a_caller_that_leaves_cancels_every_choice(caller, scheduler, when):
    body = {"prompt": "a", "n": 2, "stream": when != "whole"}
    call = asyncio.ensure_future(caller.session.post(caller.url + TEXT, json=body))
    starts = [await scheduler.accept() for _ in range(2)]
    if when == "streaming":
        scheduler.emit(starts[0], [1], "x")
        (await call).close()
    call.cancel()
    assert {await scheduler.cancels.get() for _ in starts} == {start.handle for start in starts}


async def test_a_silent_stream_is_kept_alive(caller, scheduler, monkeypatch):
    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    call = asyncio.create_task(caller.sdk.completions.create(model="own", prompt="a", stream=True))
    start = await scheduler.accept()
    stream = await call  # its head has come with no token
    scheduler.emit(start, [1], "x")
    scheduler.end(start)
    assert [chunk.choices[0].text async for chunk in stream] == ["x", ""]


async def test_models_are_listed_by_every_name(caller):
    names = [model.id async for model in caller.sdk.models.list()]
    assert names == ["own", "served", "alias", "lora", "bare", "opaque"]
    assert (await caller.sdk.models.retrieve("lora")).root == "served"
    with pytest.raises(openai.NotFoundError, match="org/none"):
        await caller.sdk.models.retrieve("org/none")
