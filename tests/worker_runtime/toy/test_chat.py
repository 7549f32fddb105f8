import json
import re

import pytest
from jinja2 import Environment

from tests.support.fakes.worker_script import ScriptedScheduler, whole
from worker_runtime.toy import EOS_TOKEN_ID, reference_answer
from worker_runtime.toy.chat import CHAT_TEMPLATE

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 5},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 2},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
        "note": {"type": "string"},
    },
    "required": ["unit", "city", "days"],
    "$defs": {"day": {"type": "integer", "exclusiveMinimum": 3}},
}
TOOLS = [{"function": {"name": "weather", "parameters": WEATHER}}, {"function": {"name": "now"}}]


def render(messages, tools=TOOLS):
    template = Environment(trim_blocks=True, lstrip_blocks=True).from_string(CHAT_TEMPLATE)
    return template.render(messages=messages, tools=tools, add_generation_prompt=True)


def converse(question):
    """The model's turns, each as its text and its calls."""
    messages, turns = [{"role": "user", "content": question}], []
    while not turns or turns[-1][1]:
        *answer, last = reference_answer(render(messages), 1000)
        assert last == EOS_TOKEN_ID
        text, *calls = re.split("</?tool_call>", bytes(answer).decode())
        calls = [json.loads(call) for call in calls if call.strip()]
        turns.append((text, [(call["name"], call["arguments"]) for call in calls]))
        messages.append({"role": "assistant", "tool_calls": [{"function": c} for c in calls]})
        messages += [{"role": "tool", "content": f"{call['name']} ran"} for call in calls]
    return turns


def test_a_chat_without_tools_is_plain_lines():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert render(messages, None) == "system: Be brief.\nuser: Hi\nassistant: "


def test_it_calls_the_first_tool_with_arguments_that_fit_and_then_quotes_the_result():
    (_, [(name, arguments)]), last = converse("Is it cold?")
    assert re.fullmatch("[a-z]{5}", city := arguments.pop("city"))
    assert (name, arguments) == ("weather", {"days": [4, 4], "unit": "C"})
    assert last == ("The result is: weather ran", [])
    assert converse("Is it warm?")[0][1][0][1]["city"] != city


def test_commands_steer_several_turns():
    question = (
        'Please @think Hm. @say So: @call now @also weather {"city": "Köln"}\n@call now @say Bye'
    )
    assert converse(question) == [
        ("<think>Hm.</think>So:", [("now", {}), ("weather", {"city": "Köln"})]),
        ("", [("now", {})]),
        ("Bye", []),
    ]


def test_a_schema_that_has_no_end_gets_a_call_that_has():
    endless = {"properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    tools = [{"function": {"name": "f", "parameters": endless}}]
    assert reference_answer(render([], tools), 2000)[-1] == EOS_TOKEN_ID


@pytest.mark.parametrize("overlap", [True, False])
async def test_a_worker_follows_the_script_after_a_prompt_past_the_usual_context(overlap):
    prompt = list(render([{"role": "user", "content": "x" * 33_000}]).encode())
    async with ScriptedScheduler() as scheduler:
        worker = await scheduler.toy(toy_context_tokens=40_000, overlap=overlap, toy_step_ms=1)
        worker.order(*whole(1, prompt, 200, stop_token_ids=[EOS_TOKEN_ID]))
        answer = await worker.answer(1)
    assert answer == reference_answer(prompt, 200, context_tokens=40_000)
    assert bytes(answer[:-1]).endswith(b"</tool_call>")
