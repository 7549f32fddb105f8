"""The Responses API, from the openai package to toy workers."""

import re

import openai
import pydantic
import pytest

from tests.support.agent_docs import served
from tests.support.cluster import Cluster
from tests.support.responses import checked_events, checked_response, outline
from tests.support.rigs.gateway_rig import gateway
from tests.support.rigs.server_rig import until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("responses")]

PATH = "/v1/responses"
CONTEXT_TOKENS = 4096
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}}
UNCLOSED = {"type": "grammar", "syntax": "regex", "definition": "[a"}


class Weather(pydantic.BaseModel):
    sunny: bool
    windy: bool


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_step_ms=0, toy_context_tokens=CONTEXT_TOKENS, reasoning_format="think")
        cluster.wait_ready()
        yield cluster


@pytest.fixture
async def caller(cluster):
    async with gateway(cluster.address) as caller:
        yield caller


async def respond(caller, headers=None, **body):
    """Streamed and not, which must agree."""
    body |= {"temperature": 0}
    whole = await caller.post(PATH, body, headers)
    assert whole.status == 200, whole.data
    streamed = await caller.post(PATH, body | {"stream": True}, headers)
    response, last = checked_response(whole.json), checked_events(streamed.data.decode())[-1]
    assert (outline(last.response), last.type) == (outline(response), f"response.{response.status}")
    assert last.response.usage.total_tokens == response.usage.total_tokens
    return last.response


async def count(caller, **body):
    return (await caller.sdk.responses.input_tokens.count(model="toy", **body)).input_tokens


async def test_a_tool_loop_carries_reasoning_and_finds_its_prefix_cached(caller):
    items = [{"role": "user", "content": '@think Easy. @call add {"a": 1} @also add {"a": 2}'}]
    first = await respond(caller, input=items, tools=[ADD])
    thought, *calls = first.output
    assert outline(first) == [
        *[("reasoning", "Easy."), ("function_call", '{"a": 1}'), ("function_call", '{"a": 2}')]
    ]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    items.append({"type": "reasoning", "encrypted_content": thought.encrypted_content})
    items += [call.to_dict() for call in calls]
    items += [{"type": "function_call_output", "call_id": c.call_id, "output": "3"} for c in calls]
    second = await respond(caller, input=items, tools=[ADD])
    assert second.output_text.startswith("The result is: 3")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert second.usage.input_tokens == await count(caller, input=items, tools=[ADD])


async def test_it_gives_the_text_that_chat_completions_gives(caller):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chat = await caller.sdk.chat.completions.create(
        model="toy", messages=messages, max_tokens=24, temperature=0
    )
    response = await respond(caller, instructions="Be brief.", input="Hello", max_output_tokens=24)
    assert response.output_text == chat.choices[0].message.content != ""
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", r'"[ab]{3}"\n[0-9]'), ("lark", 'start: "\\"" /[ab]/~3 "\\"\\n" /[0-9]/')],
)
async def test_a_custom_tools_input_is_held_to_its_format(caller, syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    tool = {"type": "custom", "name": "code"}
    response = await respond(
        caller, input="hi", tools=[ADD, tool | {"format": grammar}], tool_choice=tool
    )
    assert re.fullmatch(r'"[ab]{3}"\n[0-9]', response.output[-1].input)


async def test_the_openai_package_parses_structured_output_from_a_stream(caller):
    asked = {"model": "toy", "input": '@say {"sunny": "perhaps"}', "tools": [ADD], "temperature": 0}
    async with caller.sdk.responses.stream(**asked, text_format=Weather) as stream:
        assert isinstance((await stream.get_final_response()).output_parsed, Weather)


async def test_logprobs_spell_the_message(caller):
    include = ["message.output_text.logprobs"]
    response = await respond(
        caller, input="@think No. @say Hi.", tools=[ADD], include=include, top_logprobs=2
    )
    logprobs = response.output[-1].content[0].logprobs
    assert [(each.token, len(each.top_logprobs)) for each in logprobs] == [(c, 2) for c in "Hi."]


async def test_a_prompt_that_is_too_long_is_refused_or_truncated(caller):
    items = [{"role": role, "content": "x" * 900} for role in ["user", "assistant"] * 3 + ["user"]]
    with pytest.raises(openai.BadRequestError) as refusal:
        await caller.sdk.responses.create(model="toy", input=items, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    response = await respond(caller, input=items, truncation="auto", max_output_tokens=2)
    assert response.usage.input_tokens == await count(caller, input=items[4:])
    assert await count(caller, input=items) > CONTEXT_TOKENS


async def test_batons_fields_and_headers_schedule_it(cluster, caller):
    body = {"input": "hi", "max_output_tokens": 1, "service_tier": "flex", "request_id": "mine"}
    response = checked_response((await caller.post(PATH, body, {"X-Baton-Tenant": "acme"})).json)
    assert (response.id, response.service_tier) == ("mine", "flex")
    await until(lambda: served(cluster, "acme", 10) == 1)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"temperature": -1}, "temperature"),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": 1}}}},
            "text.format",
        ),
        ({"input": "\ud800"}, "input"),
        ({"tools": [{"type": "custom", "name": "code", "format": UNCLOSED}]}, "code"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"conversation": "conv_1", "instructions": "x" * 2**20}, "conversation"),
        ({"surprise": 1}, "surprise"),
    ],
)
async def test_a_refusal_names_the_field_as_this_api_does(caller, body, param):
    got = await caller.post(PATH, {"input": "hi"} | body)
    assert got.status == 400 and param in got.error["message"], got.data


async def test_a_stored_call_is_answered_in_the_next_turn_as_if_it_were_sent_again(caller):
    create, usual = caller.sdk.responses.create, {"model": "toy", "tools": [ADD], "temperature": 0}
    question = [{"role": "user", "content": "Add."}]
    first = await create(input=question, tool_choice="required", **usual)
    calls = [item for item in first.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "3"} for c in calls]
    usual |= {"max_output_tokens": 16, "tool_choice": "none"}
    chained = await create(input=results, previous_response_id=first.id, **usual)
    resent = await create(input=[*question, *first.output, *results], store=False, **usual)
    assert calls and outline(chained) == outline(resent)
    assert chained.usage.input_tokens == resent.usage.input_tokens
    with pytest.raises(openai.NotFoundError, match="was not stored"):
        await caller.sdk.responses.retrieve(resent.id)
