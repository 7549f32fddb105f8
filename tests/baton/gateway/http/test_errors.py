"""Errors have the words and the headers that clients act on."""

import asyncio

import openai
import pytest
from grpc import StatusCode

from baton.gateway.http.errors import ContextExceeded, from_server
from tests.support.rigs.cells_rig import address, worker_with
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.server_rig import serving


async def test_a_prompt_that_is_too_long_is_worded_as_litellm_and_langchain_match_it():
    async with serving() as rig, gateway(address(rig)) as caller:
        await worker_with(rig, context_tokens=64)
        for path, body in [
            (CHAT, {"messages": HI, "max_tokens": 60}),  # the scheduler refuses it
            (CHAT, {"messages": HI * 1000}),  # the gateway's tokenizer gives up
            (TEXT, {"prompt": [1] * 64, "stream": True}),
        ]:
            got = await caller.post(path, body)
            assert (got.status, got.error["code"]) == (400, "context_length_exceeded")
            message = got.error["message"]
            assert message.startswith("This model's maximum context length is 64 tokens")
            assert "prompt is too long" in message and "exceeds the context window" in message


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 64 tokens. Your prompt contains 70 input tokens.",
        "The input (70 tokens) is longer than the model's context length (64 tokens).",
        "request (70 tokens) exceeds the available context size (64 tokens), try increasing it",
    ],
)
def test_a_servers_own_words_for_it_are_understood(message):
    error = from_server(400, message)
    assert isinstance(error, ContextExceeded)
    assert (error.prompt_tokens, error.context_tokens) == (70, 64)


async def test_an_id_that_is_in_use_is_not_sent_again(caller, scheduler):
    sdk = caller.sdk.with_options(max_retries=2)
    call = asyncio.create_task(sdk.chat.completions.create(model="own", messages=HI))
    scheduler.end(await scheduler.accept(), StatusCode.ALREADY_EXISTS)
    again = asyncio.create_task(scheduler.starts.get())
    await asyncio.wait([call, again], return_when=asyncio.FIRST_COMPLETED)
    assert again.cancel()
    with pytest.raises(openai.ConflictError):
        await call
