"""The anthropic package against `baton gateway` and a toy cluster."""

import json

import anthropic
import pytest

from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2, 3]}, "b": {"enum": [1, 2, 3]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
ADD = {"name": "add", "description": "Adds two numbers.", "input_schema": SCHEMA}
MULTIPLY = ADD | {"name": "multiply", "description": "Multiplies them."}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_step_ms=0, reasoning_format="think")
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        yield gateway.url


@pytest.fixture(scope="module")
def client(url):
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def create(messages, **fields):
        fields = {"model": "toy", "max_tokens": 400, "extra_body": {"temperature": 0}} | fields
        if request.param == "whole":
            return client.messages.create(messages=messages, **fields)
        with client.messages.stream(messages=messages, **fields) as events:
            return events.get_final_message()

    return create


def user(content):
    return {"role": "user", "content": content}


def uses(message):
    return [block for block in message.content if block.type == "tool_use"]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_tool_loop_of_several_turns_is_counted_and_cached(create, client):
    script = '@think Hm. @call add {"a": 1, "b": 2} @also add {"a": 3, "b": 3} '
    chat, replies = [user(script + '@call multiply {"a": 2, "b": 2}')], []
    fields = {"tools": [ADD, MULTIPLY], "system": "Be exact.", "thinking": {"type": "adaptive"}}
    for _ in range(3):
        replies.append(message := create(chat, **fields))
        count = client.messages.count_tokens(model="toy", messages=chat, **fields)
        assert count.input_tokens == prompt_tokens(message)
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))}
            for use in uses(message)
        ]
        chat += [{"role": "assistant", "content": message.content}, user(results)]
    first, second, last = replies
    assert [each.stop_reason for each in replies] == ["tool_use", "tool_use", "end_turn"]
    assert first.content[0].thinking == "Hm."
    assert [use.input for use in uses(first)] == [{"a": 1, "b": 2}, {"a": 3, "b": 3}]
    assert len({use.id for use in uses(first) + uses(second)}) == 3
    assert last.content[-1].text == "The result is: 4"
    assert last.usage.cache_read_input_tokens > 0.8 * prompt_tokens(first)


def test_tool_choice_forces_limits_and_forbids_calls(create):
    tools, forced = [ADD, MULTIPLY | {"strict": True}], {"type": "tool", "name": "multiply"}
    (use,) = uses(create([user("@call multiply")], tools=tools, tool_choice=forced))
    assert (use.name, sorted(use.input)) == ("multiply", ["a", "b"])
    assert uses(create([user("@think Hm. @say No.")], tools=tools, tool_choice={"type": "any"}))
    two, single = [user("@call add @also add")], {"type": "auto", "disable_parallel_tool_use": True}
    assert len(uses(create(two, tools=tools, tool_choice=single))) == 1
    assert not uses(create(two, tools=tools, tool_choice={"type": "none"}))


def test_an_output_format_is_enforced(create):
    message = create(
        [user("Hi")], output_config={"format": {"type": "json_schema", "schema": SCHEMA}}
    )
    assert sorted(json.loads(message.content[-1].text)) == ["a", "b"]


def test_a_stop_sequence_is_named(create):
    message = create([user("@say One. Two. Three.")], tools=[ADD], stop_sequences=["Ten", " Two"])
    assert (message.content[0].text, message.stop_reason) == ("One.", "stop_sequence")
    assert message.stop_sequence == " Two"


def test_a_prefilled_turn_goes_on_as_the_model_would_have(create):
    chat = [user("@say One. Two. Three.")]
    message = create([*chat, {"role": "assistant", "content": "One. T"}], tools=[ADD])
    assert message.content[0].text == "wo. Three."


def test_no_tokens_warm_the_cache(create, request):
    chat = [user(f"{request.node.name} {'words ' * 100}")]
    warming, message = create(chat, max_tokens=0), create(chat, max_tokens=1)
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert message.usage.cache_read_input_tokens > 500 > warming.usage.cache_read_input_tokens


def test_a_big_body_is_read_like_a_small_one(create):
    chat = [user("@call add")]
    big = create(chat, tools=[ADD], metadata={"user_id": "u" * 2**21})
    assert uses(big)[0].input == uses(create(chat, tools=[ADD]))[0].input
