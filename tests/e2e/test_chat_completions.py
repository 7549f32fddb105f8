"""The openai package calls tools and asks for JSON, through real processes with the toy model."""

import json
import re

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.cluster import Cluster
from tests.support.rigs.scripted_calls import ADD, STRICT_ADD

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add("decode", mixed=True, toy_step_ms=0, reasoning_format="think")
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="-", max_retries=0) as sdk:
            yield sdk


def ask(sdk, messages, stream=False, **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    fields |= {"model": "toy", "messages": messages, "temperature": 0, "max_tokens": 1000}
    if not stream:
        return sdk.chat.completions.create(**fields).choices[0]
    state = ChatCompletionStreamState()
    for chunk in sdk.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    return state.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_several_turns_with_parallel_calls(sdk, stream):
    script = '@think Easy. @call add {"a": 1, "b": 2} @also add {"a": 3, "b": 4} '
    messages = [{"role": "user", "content": script + '@call add {"a": 3, "b": 7}'}]
    turns, tool = [], STRICT_ADD if stream else ADD
    while (choice := ask(sdk, messages, stream, tools=[tool])).finish_reason == "tool_calls":
        messages.append(choice.message)
        turns.append([])
        for call in choice.message.tool_calls:
            turns[-1].append(total := sum(json.loads(call.function.arguments).values()))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
    assert turns == [[3, 7], [10]] and messages[1].reasoning_content == "Easy."
    assert (choice.message.content, choice.finish_reason) == ("The result is: 10", "stop")


def test_tool_choice_forces_a_call_or_forbids_one(sdk):
    named = {"type": "function", "function": {"name": "add"}}
    (call,) = ask(sdk, "@say No.", tools=[STRICT_ADD], tool_choice=named).message.tool_calls
    assert json.loads(call.function.arguments).keys() == {"a", "b"}
    assert not ask(sdk, "Add.", tools=[ADD], tool_choice="none").message.tool_calls


def test_an_answer_has_the_form_that_was_asked_for(sdk):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    spec = {"name": "verdict", "schema": schema | {"additionalProperties": False}}
    choice = ask(sdk, "Well?", response_format={"type": "json_schema", "json_schema": spec})
    assert json.loads(choice.message.content) in ({"ok": True}, {"ok": False})
    for fields, pattern in [
        ({"guided_regex": r"[0-9]{3}-[a-c]"}, r"[0-9]{3}-[a-c]"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"grammar": 'root ::= "a" [0-9] "z"'}, "a[0-9]z"),
        ({"logit_bias": {str(ord("q")): 100}}, "q+"),
    ]:
        assert re.fullmatch(pattern, ask(sdk, "Well?", extra_body=fields).message.content)
    with pytest.raises(openai.BadRequestError, match="regex"):
        ask(sdk, "Well?", extra_body={"guided_regex": "("})
