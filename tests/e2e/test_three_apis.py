"""One chat gets one answer, in Chat Completions, Responses and Messages."""

import json

import anthropic
import openai
import pytest

from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

SYSTEM, QUESTION, ARGUMENTS = "Be exact.", "What is 1 + 2?", '{"a": 1, "b": 2}'
ADD = {"name": "add", "description": "Adds."}
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
MAX_TOKENS = 120


def chat_completion(url, turns, has_tools):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    if turns > 1:
        call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}
        messages += [
            {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "3"},
        ]
    tools = [{"type": "function", "function": ADD | {"parameters": SCHEMA}}] * has_tools
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        reply = client.chat.completions.create(
            model="toy", messages=messages, tools=tools, temperature=0, max_tokens=MAX_TOKENS
        )
    message = reply.choices[0].message
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    return message.content or "", calls, reply.usage.prompt_tokens, reply.usage.completion_tokens


def response(url, turns, has_tools):
    items = [{"role": "user", "content": QUESTION}]
    if turns > 1:
        items += [
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "c1", "name": "add", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "3"},
        ]
    tools = [ADD | {"type": "function", "parameters": SCHEMA}] * has_tools
    fields = {"instructions": SYSTEM, "temperature": 0, "max_output_tokens": MAX_TOKENS}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        reply = client.responses.create(model="toy", input=items, tools=tools, **fields)
    calls = [json.loads(item.arguments) for item in reply.output if item.type == "function_call"]
    return reply.output_text, calls, reply.usage.input_tokens, reply.usage.output_tokens


def message(url, turns, has_tools):
    messages = [{"role": "user", "content": QUESTION}]
    if turns > 1:
        use = {"type": "tool_use", "id": "c1", "name": "add", "input": json.loads(ARGUMENTS)}
        result = {"type": "tool_result", "tool_use_id": "c1", "content": "3"}
        messages += [
            {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
            {"role": "user", "content": [result]},
        ]
    tools = [ADD | {"input_schema": SCHEMA}] * has_tools
    fields = {"system": SYSTEM, "extra_body": {"temperature": 0}, "max_tokens": MAX_TOKENS}
    with anthropic.Anthropic(base_url=url, api_key="unused") as client:
        reply = client.messages.create(model="toy", messages=messages, tools=tools, **fields)
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [block.input for block in reply.content if block.type == "tool_use"]
    prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return text, calls, prompt_tokens, reply.usage.output_tokens


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_step_ms=0)
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        yield gateway.url


@pytest.mark.parametrize("has_tools", [False, True])
@pytest.mark.parametrize("turns", [1, 2])
def test_the_three_apis_give_the_same_answer(url, turns, has_tools):
    """The toy model's random text, and the arguments that it makes up, follow from every token."""
    text, calls, *counts = expected = chat_completion(url, turns, has_tools)
    assert bool(calls) == (has_tools and turns == 1) and (text or calls) and all(counts)
    assert response(url, turns, has_tools) == expected
    assert message(url, turns, has_tools) == expected
