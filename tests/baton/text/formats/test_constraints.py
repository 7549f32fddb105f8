"""The grammar of a whole answer. tests/integration/test_chat_templates.py has each real format."""

import pytest

from baton.text.prompts import InvalidField, needs_grammar
from baton.v1.common_pb2 import Grammar
from baton.v1.scheduler_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED
from tests.support.tool_caller.chats import Model, Parsed, chat_of, function

TEMPLATE = "{{ tools | tojson }}{{ messages | tojson }}{{ start }}"
DIGIT = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
TOOLS = [function("strict", DIGIT, strict=True), function("loose", DIGIT), function("bare")]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(scope="module", params=["special", "added", "spelled"])
def model(request):
    tokens = {request.param: MARKERS} if request.param != "spelled" else {}
    return Model(TEMPLATE, **tokens, tool_format="hermes", reasoning_format="think")


def test_under_auto_text_is_free_and_only_strict_tools_are_held(model):
    auto = model.tokenize(chat_of(tools=TOOLS))
    answer = "<think>a < b</think>\n\nSo <tool " + call("strict", '{"a": 1}')
    assert model.allows(auto, answer)
    assert model.read(auto, answer) == Parsed("So <tool", "a < b", (("strict", {"a": 1}),))
    assert model.allows(auto, "No call.") and model.allows(auto, call("loose", '{"b": 3}'))
    assert not model.allows(auto, "So " + call("strict", '{"a": 3}'))
    assert not model.allows(auto, call("unknown", "{}"))


def test_a_forced_call_has_no_text_and_fits_its_schema_if_that_compiles(model):
    tools = [*TOOLS, function("odd", {"propertyNames": {"format": "zip"}})]
    forced = model.tokenize(chat_of(tools=tools, tool_choice=TOOL_CHOICE_REQUIRED))
    for answer in (call("loose", '{"a":2}'), call("bare", "{}"), call("odd", '{"b": 3}')):
        assert model.allows(forced, answer) and model.allows(forced, f"<think>a</think>\n{answer}")
    for answer in ("", "So" + call("bare", "{}"), call("loose", "{}"), call("bare", '{"a": 1}')):
        assert not model.allows(forced, answer)


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar(json_schema='{"const": 12}'),
        Grammar(regex=r"1\d"),
        Grammar(choices={"texts": ["12", 'a "b"']}),
        Grammar(lark='start: r0 "2"\nr0: "1" // a comment'),
    ],
    ids=lambda grammar: grammar.WhichOneof("kind"),
)
def test_a_caller_s_grammar_holds_behind_reasoning_and_beside_tools(model, grammar):
    opened = model.tokenize(chat_of(template_kwargs_json='{"start": "<think>\\n"}'), grammar)
    assert model.allows(opened, "Hm\n</think>\n\n12") and not model.allows(opened, "12")
    beside = model.tokenize(chat_of(tools=TOOLS), grammar)
    assert all(model.allows(beside, a) for a in ("12", "<think></think>12", call("bare", "{}")))
    assert not model.allows(beside, "<think></think>no")
    closed = model.tokenize(chat_of(template_kwargs_json='{"start": "</think>\\n"}'), grammar)
    assert (closed.grammar, closed.output) == (grammar, None)


@pytest.mark.parametrize(
    ("fields", "needed"),
    [
        ({}, True),
        ({"tool_choice": TOOL_CHOICE_NONE}, False),
        ({"allowed_tools": ["loose"]}, False),
        ({"allowed_tools": ["loose"], "tool_choice": TOOL_CHOICE_REQUIRED}, True),
    ],
)
def test_only_strict_or_forced_tools_need_a_grammar(model, fields, needed):
    chat = chat_of(tools=TOOLS, **fields)
    assert needs_grammar(chat) == (model.tokenize(chat).grammar is not None) == needed


@pytest.mark.parametrize(
    ("name", "schema", "cause"),
    [
        ("hermes", {"properties": {"a": {"uniqueItems": True}}}, "uniqueItems"),
        ("hermes", {"type": "string"}, 'must have the type "object"'),
        ("qwen3-coder", {"anyOf": [DIGIT]}, "anyOf at its top"),
        ("qwen3-coder", {"required": 3}, "cannot be compiled"),
    ],
)
def test_a_strict_tool_that_cannot_be_held_is_refused_by_name(name, schema, cause):
    chat = chat_of(tools=[TOOLS[0], function("odd", schema, strict=True)])
    with pytest.raises(InvalidField, match=rf"tools\[1\], odd, .*{cause}"):
        Model(TEMPLATE, tool_format=name).tokenize(chat)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^\d+/a$"}, "12/a", "12/ab"),
        ({"type": "string", "pattern": "b", "maxLength": 3}, "a\nb", "abcd"),
        ({"type": "string", "minLength": 2}, "é\n", "é"),
        ({"enum": ["1", True]}, "True", "False"),
    ],
)
def test_qwen3_coder_s_strings_are_held_though_they_have_no_quotes(schema, good, bad):
    model = Model(TEMPLATE, tool_format="qwen3-coder")
    tool = function("f", {"properties": {"a": schema}, "required": ["a"]}, strict=True)
    held = model.tokenize(chat_of(tools=[tool]))
    answer = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert model.allows(held, answer.format(good)) and not model.allows(held, answer.format(bad))
