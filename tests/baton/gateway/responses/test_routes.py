"""A response that an attached server writes, or that fails, with a scripted scheduler."""

import asyncio
import json

import grpc
import openai
import pytest

from tests.support.responses import checked_events, checked_response, outline

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
BODY = {
    "model": "served",
    "input": [{"role": "user", "content": [IMAGE]}],
    "tools": [{"type": "custom", "name": "run"}],
}
FUNCTION = {"name": "run", "arguments": '{"input": "ls"}'}
SAID = {"reasoning": "Hm.", "content": "So:", "tool_calls": [{"id": "a", "function": FUNCTION}]}
USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}


@pytest.mark.parametrize("stream", [False, True])
async def test_an_image_goes_to_a_server_as_a_chat_and_its_reply_is_a_response(
    scheduler, caller, stream
):
    asking = asyncio.create_task(caller.post("/v1/responses", BODY | {"stream": stream}))
    start = await scheduler.accept()
    passed = start.request.passthrough
    (part,) = json.loads(passed.body)["messages"][0]["content"]
    assert (passed.path, part["image_url"]["url"]) == ("/v1/chat/completions", IMAGE["image_url"])
    choice = {"index": 0, "delta" if stream else "message": SAID, "finish_reason": "tool_calls"}
    data = json.dumps({"choices": [choice], "usage": USAGE})
    data = f"data: {data}\n\ndata: [DONE]\n\n" if stream else data
    kind = "text/event-stream" if stream else "application/json"
    scheduler.reply(start, data.encode(), status=200, content_type=kind)
    scheduler.end(start)
    got = await asking
    response = (
        checked_events(got.data.decode())[-1].response if stream else checked_response(got.json)
    )
    assert outline(response) == [
        ("reasoning", "Hm."),
        ("message", "So:"),
        ("custom_tool_call", "ls"),
    ]
    assert (response.usage.total_tokens, response.usage.input_tokens_details.cached_tokens) == (
        14,
        4,
    )


async def test_the_openai_package_raises_when_an_answer_is_lost_in_mid_stream(scheduler, caller):
    asking = asyncio.create_task(caller.sdk.responses.create(model="own", input="hi", stream=True))
    start = await scheduler.accept()
    scheduler.emit(start, [1], "Half")
    deltas = []
    with pytest.raises(openai.APIError) as failure:
        async for event in await asking:
            if event.type == "response.output_text.delta":
                deltas.append(event.delta)
                scheduler.end(start, grpc.StatusCode.ABORTED, message="its worker is gone")
    assert (deltas, failure.value.code) == (["Half"], "answer_lost")
