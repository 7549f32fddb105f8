"""Calls, reasoning and echoes in replies, as the openai package reads them."""

import asyncio
import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from baton.v1 import scheduler_pb2 as pb
from baton.v1.worker_pb2 import Tokenizer
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT
from tests.support.rigs.scripted_calls import ADD, SHELL, exchange
from worker_runtime.toy.chat import CHAT_TEMPLATE

THINKER = Tokenizer(chat_template=CHAT_TEMPLATE, tool_format="hermes", reasoning_format="think")
THOUGHT = "<think>hmm</think>"

both = pytest.mark.parametrize("stream", [False, True])


def written(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def answer(caller, current):
    """The reply when the model writes this text, a few tokens at a time."""
    current.offer_text("own", "digest", THINKER)

    async def answer(text, *, n=1, path=CHAT, reason=pb.FINISH_REASON_STOP, **fields):
        usual = {"messages": HI} if path == CHAT else {}
        body = {"model": "own", "n": n, "stream_options": {"include_usage": True}} | usual | fields
        call, data = asyncio.create_task(caller.post(path, body)), text.encode()
        for start in [await current.accept() for _ in range(n)]:
            for at in range(0, len(data), 7):
                current.emit(start, data[at : at + 7], "")
                await asyncio.sleep(0)
            usage = {"prompt_tokens": 5, "output_tokens": len(data)}
            current.end(start, usage=usage, finish_reason=reason)
        return await call

    return answer


def completion(got):
    """It is checked against the package's types, and a stream is put together by the package."""
    assert got.status == 200, got.data
    if not got.events:
        return ChatCompletion.model_validate(got.json)
    state = ChatCompletionStreamState()
    for event in got.events[:-1]:
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    return state.current_completion_snapshot


@both
async def test_each_choice_has_its_reasoning_its_text_and_its_calls(answer, stream):
    text = f"{THOUGHT}Süre.{written(a=1, b=2)}{written(a=3, b=4)}"
    reply = completion(await answer(text, n=2, tools=[ADD], stream=stream))
    ids = set()
    for choice in reply.choices:
        message = choice.message
        assert (message.reasoning_content, message.reasoning) == ("hmm", "hmm")
        assert (message.content, choice.finish_reason) == ("Süre.", "tool_calls")
        arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
        assert arguments == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
        ids |= {call.id for call in message.tool_calls}
    assert len(ids) == 4
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * len("<think>hmm")


@both
async def test_a_call_that_is_cut_off_is_text(answer, stream):
    cut = written(a=1, b=2)[:30]
    got = await answer(cut, tools=[ADD], stream=stream, reason=pb.FINISH_REASON_LENGTH)
    (choice,) = completion(got).choices
    assert (choice.message.content, choice.finish_reason) == (cut, "length")
    assert not choice.message.tool_calls


@both
async def test_the_older_functions_get_the_older_reply(answer, stream):
    got = await answer(written(a=1, b=2), functions=[ADD["function"]], stream=stream)
    (choice,) = completion(got).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "add")
    assert not (choice.message.tool_calls or choice.message.content)


async def test_a_custom_tool_gets_its_input_as_text(answer):
    got = await answer(written("shell", input='echo "é"'), tools=[ADD, SHELL])
    message = completion(got).choices[0].message
    assert (message.content, message.tool_calls[0].custom.input) == (None, 'echo "é"')


@both
async def test_reasoning_may_be_left_out(answer, stream):
    got = await answer(f"{THOUGHT}Yes.", include_reasoning=False, stream=stream)
    assert completion(got).choices[0].message.content == "Yes." and b"hmm" not in got.data


@both
async def test_logprobs_cover_every_token_even_of_a_call(caller, current, stream):
    current.offer_text("own", "digest", THINKER)
    data = f"{THOUGHT}{written(a=1, b=2)}".encode()

    def write(start):
        for byte in data:
            chosen = {"chosen": {"token_id": byte, "piece": bytes([byte])}}
            current.emit(start, [byte], "", extras=[{"handle": start.handle, "logprobs": [chosen]}])

    body = {"model": "own", "messages": HI, "tools": [ADD], "logprobs": True, "stream": stream}
    (choice,) = completion((await exchange(caller, current, body, answer=write))[1]).choices
    assert "".join(each.token for each in choice.logprobs.content) == data.decode()
    assert len(choice.message.tool_calls) == 1


@both
async def test_what_the_scheduler_parsed_reads_the_same(caller, current, stream):
    call = pb.ToolCall(id="c1", name="add", arguments_json="{}")

    def write(start):
        extra = {"handle": start.handle, "reasoning": "hmm", "tool_calls": [call]}
        current.emit(start, [1], "Sure.", extras=[extra])

    body = {"model": "own", "messages": HI, "tools": [ADD], "stream": stream}
    (choice,) = completion((await exchange(caller, current, body, answer=write))[1]).choices
    message = choice.message
    assert (message.reasoning, message.content, message.tool_calls[0].id) == ("hmm", "Sure.", "c1")
    assert choice.finish_reason == "tool_calls"


@both
async def test_echo_puts_the_prompt_or_the_assistants_last_message_first(answer, stream):
    for prompt in ("é:", list("é:".encode())):
        got = await answer("b", path=TEXT, prompt=prompt, echo=True, stream=stream)
        bodies = got.events[:-2] or [got.json]
        assert "".join(body["choices"][0]["text"] for body in bodies) == "é:b"
    for role, expected in [("assistant", "ab"), ("user", "b")]:
        got = await answer("b", messages=[{"role": role, "content": "a"}], echo=True, stream=stream)
        assert completion(got).choices[0].message.content == expected


@both
async def test_a_reply_names_the_tier_that_it_ran_in(answer, stream):
    for fields, tier in [
        ({}, "default"),
        ({"service_tier": "flex"}, "flex"),
        ({"service_tier": "fast"}, "priority"),
        ({"service_tier": "flex", "priority": 0}, "default"),
    ]:
        assert completion(await answer("a", stream=stream, **fields)).service_tier == tier
