"""Real models' chat templates, which `make tools` fetches, with transformers as the reference."""

import functools
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.text import Codec
from baton.text.cache import SegmentCache
from baton.text.prompts import InvalidField
from baton.v1.common_pb2 import Grammar
from baton.v1.scheduler_pb2 import TOOL_CHOICE_REQUIRED
from tests.support.examples import TOOLS as INSTALLED
from tests.support.examples import tool
from tests.support.tool_caller.chats import (
    END,
    QUESTION,
    SPECIAL_TOKENS,
    Model,
    Parsed,
    called,
    chat_of,
    function,
    parse,
)

pytestmark = pytest.mark.integration

FORMATS = {
    "qwen2_5": "Hermes",
    "qwen3": "Hermes",
    "qwen3_thinking_2507": "Hermes",
    "qwen3_coder": "Qwen3Coder",
    "qwen3_5_think": "Qwen3Coder",
    "llama3_1": "Llama3",
    "llama3_2": "Llama3",
    "mistral_medium_3_5": "Mistral",
    "deepseekv3_v2": "DeepSeek",  # R1-0528
    "deepseekv3_v4": "DeepSeek",  # V3-0324
    "deepseekv3_v5": "DeepSeek",  # V3.1
}
each_template = pytest.mark.parametrize("name", FORMATS)
each_tokenizer = pytest.mark.parametrize("special", [True, False], ids=["special", "spelled"])

MARKERS = re.compile(r"<[|\uff5c][^<>]+>|</?(?:think|tool_call)>|\[/?(?:TOOL_CALLS|ARGS|THINK)\]")
PLACE = {"type": "object", "properties": {"zip": {"type": "string"}}, "required": ["zip"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any <text>, é"},
        "count": {"type": "integer", "minimum": 0, "maximum": 999},
        "exact": {"type": "boolean"},
        "unit": {"enum": ["C", "F"]},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}
TOOLS = [
    function("look", SCHEMA, description="Looks & finds.", strict=True),
    function("look_again", {"type": "object", "properties": {}}, description="Once more."),
]
ARGUMENTS = {
    "text": '12 "é"\n  {x}',
    "count": 3,
    "exact": True,
    "unit": "C",
    "limit": None,
    "places": [{"zip": "007"}],
}


def source_of(name):
    return tool(INSTALLED / f"chat_templates/trl/chat_templates/{name}.jinja").read_text()


@functools.cache
def model_of(name, special=True):
    source = source_of(name)
    # DeepSeek's templates show calls but no tools, and its users put those in the system message.
    flags = {"tool_format": "deepseek"} if "deepseek" in name else {}
    return Model(source, sorted(set(MARKERS.findall(source))) if special else (), **flags)


def reference(name, messages, tools=None, **options):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model_of(name, False).tokenizer)
    options = {"add_generation_prompt": True, **SPECIAL_TOKENS, **options}
    return tokenizer.apply_chat_template(
        messages, tools, chat_template=source_of(name), tokenize=False, **options
    )


def turn_with(name, calls, **fields):
    if "llama" in name:  # its template takes one
        calls = calls[:1]
    as_given = functools.partial(json.dumps, ensure_ascii=False) if "deepseek" in name else dict
    made = [called(f"call_{i}", tool, as_given(value)) for i, (tool, value) in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": made, **fields}


def answer_with(name, calls):
    """What the model writes to make these calls, as its template has it, and the calls."""
    turn = turn_with(name, calls, reasoning_content="Hm.")
    prompt = reference(name, QUESTION, TOOLS)
    whole = reference(name, [*QUESTION, turn], TOOLS, add_generation_prompt=False)
    assert whole.startswith(prompt)
    ends = rf"(<\|im_end\|>\n|<\|eot_id\|>|{END}|<.end.of.sentence.>)$"
    return re.sub(ends, "", whole.removeprefix(prompt)), tuple(calls[: len(turn["tool_calls"])])


@each_template
def test_the_format_is_found_from_the_template(name):
    model = Model(source_of(name))
    assert type(model.codec.chat_format.calls).__name__ == FORMATS[name]
    assert model.codec.takes_tools == ("deepseek" not in name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("smollm2", "no place"), ("deepseekv3_v5", "no place"), ("glm4moe", "--tool-format")],
)
def test_tools_that_cannot_be_shown_or_parsed_are_refused(name, cause):
    with pytest.raises(InvalidField, match=cause):
        Model(source_of(name)).tokenize(chat_of(tools=TOOLS))


@each_template
def test_each_turn_of_a_tool_loop_is_rendered_as_in_transformers(name):
    calls = [("look", ARGUMENTS), ("look_again", {})]
    turn = turn_with(name, calls, content="One moment.", reasoning_content="I should look.")
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": "look", "content": '{"found": "é"}'}
        for call in turn["tool_calls"]
    ]
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION, turn, *results]
    later = [{"role": "assistant", "content": "Found."}, {"role": "user", "content": "Thanks."}]
    for chat in (QUESTION, messages[:2], messages, messages + later):
        assert model_of(name).render(chat_of(chat, TOOLS)) == reference(name, chat, TOOLS)
        assert model_of(name).render(chat_of(chat)) == reference(name, chat)


@each_template
def test_a_last_message_is_continued_as_in_transformers(name):
    messages = [*QUESTION, {"role": "assistant", "content": "It is "}]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    expected = reference(name, messages, TOOLS, **options)
    assert model_of(name).render(chat_of(messages, TOOLS, continue_last=True)) == expected


@pytest.mark.parametrize(
    ("name", "fields", "variables", "in_reasoning"),
    [
        ("qwen3", {"reasoning_effort": "none"}, {"enable_thinking": False}, False),
        ("qwen3_5_think", {"reasoning_effort": "low"}, {}, True),
        ("qwen3_5_think", {"reasoning_effort": "none"}, {"enable_thinking": False}, False),
        ("deepseekv3_v5", {"reasoning_effort": "high"}, {"thinking": True}, True),
        ("deepseekv3_v5", {"template_kwargs_json": '{"thinking": 1}'}, {"thinking": 1}, True),
        ("deepseekv3", {}, {}, True),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}, False),
    ],
)
def test_reasoning_is_turned_on_and_off(name, fields, variables, in_reasoning):
    model, chat = model_of(name), chat_of(**fields)
    assert model.render(chat) == reference(name, QUESTION, **variables)
    output = model.tokenize(chat).output
    assert bool(output and output.in_reasoning) == in_reasoning


@pytest.mark.parametrize("name", [*FORMATS, "deepseek_r1_distill"])
def test_nothing_that_a_coding_agent_sends_is_refused_or_dropped(name):
    calls = [called(f"toolu_{word}", "look", {"text": word}) for word in ("fifth", "sixth")]
    messages = [
        {"role": "system", "content": "first"},
        {"role": "developer", "content": "second"},
        {"role": "user", "content": "third"},
        {"role": "user", "content": "fourth"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_fifth", "content": "seventh"},
        {"role": "tool", "tool_call_id": "toolu_sixth", "content": "eighth"},
        {"role": "system", "content": "ninth"},
        {"role": "user", "content": "tenth"},
    ]
    for message in messages:
        message["content"] = message.get("content") and f"my-{message['content']}"
    text = model_of(name).render(chat_of(messages, TOOLS, reasoning_effort="medium"))
    words = [message["content"] for message in messages if message["content"]]
    assert [word for word in (*words, "fifth", "sixth") if word not in text] == []


@each_tokenizer
@each_template
def test_the_calls_that_a_template_writes_are_parsed_back_and_fit_the_grammar(name, special):
    model = model_of(name, special)
    answer, calls = answer_with(name, [("look", ARGUMENTS), ("look_again", {})])
    wrong, _ = answer_with(name, [("look", ARGUMENTS | {"count": -1})])
    for choice in (0, TOOL_CHOICE_REQUIRED):
        tokenized = model.tokenize(chat_of(tools=TOOLS, tool_choice=choice))
        assert model.read(tokenized, answer) == Parsed("", "Hm." * ("Hm." in answer), calls)
        assert model.allows(tokenized, answer)
        assert not model.allows(tokenized, wrong)
    single = model.tokenize(chat_of(tools=TOOLS, single_call=True))
    assert model.allows(single, answer) == (len(calls) == 1)
    named = model.tokenize(chat_of(tools=TOOLS, tool_choice=choice, allowed_tools=["look_again"]))
    assert not model.allows(named, answer)
    assert model.allows(named, answer_with(name, [("look_again", {})])[0])


HAZARDS = [
    "</tool_call>",
    "<tool_call>",
    "[TOOL_CALLS]",
    "```",
    "}",
    '"',
    "\\",
    "\n",
    " ",
    "1",
    "é",
]


@each_template
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(HAZARDS), max_size=6).map("".join), st.integers(1, 40))
def test_any_string_comes_back_from_a_call_however_it_is_cut(name, text, step):
    answer, calls = answer_with(name, [("look", {"text": text, "count": 1})] * 2)
    output = model_of(name).tokenize(chat_of(tools=TOOLS)).output
    pieces = [answer[at : at + step] for at in range(0, len(answer), step)]
    assert parse(output, pieces)._replace(reasoning="") == Parsed(calls=calls)


def check_arguments(arguments):
    assert {"text", "count"} <= arguments.keys() <= SCHEMA["properties"].keys()
    assert isinstance(arguments["text"], str) and 0 <= arguments["count"] <= 999
    assert arguments.get("unit", "C") in ("C", "F") and arguments.get("exact", True) in (
        True,
        False,
    )
    assert isinstance(arguments.get("limit"), int | None)
    assert all(isinstance(place["zip"], str) for place in arguments.get("places", []))


@each_tokenizer
@each_template
def test_whatever_a_forced_call_s_grammar_allows_is_parsed_as_valid_calls(name, special):
    model, rng = model_of(name, special), random.Random(0)
    chat = chat_of(tools=TOOLS, tool_choice=TOOL_CHOICE_REQUIRED, allowed_tools=["look"])
    tokenized = model.tokenize(chat)
    answers = [each for _ in range(14) if (each := model.sample(tokenized, rng))]
    assert len(answers) >= 4
    for answer in answers:
        text, _, calls = model.read(tokenized, answer)
        assert calls and not text
        for _, arguments in calls:
            check_arguments(arguments)


@each_tokenizer
@each_template
def test_beside_strict_tools_an_answer_may_be_free_text_or_the_caller_s_json(name, special):
    model = model_of(name, special)
    answer, _ = answer_with(name, [("look", ARGUMENTS)])
    free = model.tokenize(chat_of(tools=TOOLS))
    start = "Hm.</think>\n\n" if free.output.in_reasoning else ""
    assert model.allows(free, start + "Use <b>, [T] or <tool> {")
    held = model.tokenize(chat_of(tools=TOOLS), Grammar(json_schema='{"type": "object"}'))
    assert model.allows(held, answer) and not model.allows(held, start + "Hello")
    for text in ('{"a": 1}', '{"name": "Bob"}', '{"name":"look","number":[]}', '{"n": "[ARGS"}'):
        assert model.allows(held, start + text)
        assert model.read(held, start + text)._replace(reasoning="") == Parsed(text)


def test_a_next_turn_with_tools_tokenizes_only_what_is_new(monkeypatch):
    model, cache, messages = model_of("qwen3"), SegmentCache(), list(QUESTION)
    for index in range(40):
        result = {"role": "tool", "content": f"line {index} " * 200}
        messages += [turn_with("qwen3", [("look", ARGUMENTS)]), result]
    whole = model.tokenize(chat_of(messages, TOOLS)).token_ids
    model.tokenize(chat_of(messages[:-2], TOOLS), cache=cache)
    encoded, encode = [], Codec._encode_whole
    monkeypatch.setattr(Codec, "_encode_whole", lambda *a: encoded.append(a[1]) or encode(*a))
    assert model.tokenize(chat_of(messages, TOOLS), cache=cache).token_ids == whole
    assert sum(map(len, encoded)) < len(whole) / 15
