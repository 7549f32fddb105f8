"""Parsing an answer as it streams."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.text.formats import reader
from baton.text.formats.output import OutputFormat
from baton.text.formats.registry import REASONING_FORMATS, TOOL_FORMATS
from baton.text.parts import Reasoning
from tests.support.tool_caller.chats import Parsed, parse


def deepseek(text):
    for short, words in {
        "<CS>": "calls begin",
        "<C>": "call begin",
        "<S>": "sep",
        "</C>": "call end",
        "</CS>": "calls end",
    }.items():
        text = text.replace(short, f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581"))
    return text


THINK = REASONING_FORMATS.named("think")
TOOLS = {"f": {"properties": {"a": {"type": "integer"}}}, "g": {}}
F, G = ("f", {"a": 1}), ("g", {})
CALL_F = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
CALL_G = '<tool_call>{"arguments":"{}","name":"g"}</tool_call>'
# Each makes the calls F and G, and F is whole at the bar.
ANSWERS = [
    ("hermes", f"{CALL_F}|\n{CALL_G}"),
    (
        "qwen3-coder",
        "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>|"
        "\n<tool_call><function=g></function></tool_call>",
    ),
    ("llama3", '{"name": "f", "parameters": {"a": 1}}|; {"name": "g", "parameters": {}}'),
    ("llama3", '<|python_tag|>{"name": "f", "arguments": {"a": 1}}|{"parameters":{},"name":"g"}'),
    ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}|, {"name": "g", "id": "x"}]'),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"a": 1}|[TOOL_CALLS]g[CALL_ID]123456789[ARGS]{}'),
    ("deepseek", deepseek('<CS><C>f<S>{"a": 1}</C>|<C>g<S>{}</C></CS>')),
    (
        "deepseek",
        deepseek(
            '<CS><C>function<S>f\n```json\n{"a": 1}\n```</C>|'
            "\n<C>function<S>g\n```json{}```</C></CS>"
        ),
    ),
]
each_answer = pytest.mark.parametrize(
    ("name", "first", "second"),
    [(name, *text.rsplit("|", 1)) for name, text in ANSWERS],
    ids=[name for name, _ in ANSWERS],
)


def output_of(name="hermes", **fields):
    return OutputFormat(**{"calls": TOOL_FORMATS.named(name)(), "tools": TOOLS} | fields)


@each_answer
def test_calls_are_parsed_behind_reasoning(name, first, second):
    answer = f"<think>\nLet me see.\n</think>\n\n{first}{second}\n"
    assert parse(output_of(name, reasoning=THINK), answer) == Parsed("", "Let me see.", (F, G))


@each_answer
def test_a_call_is_given_as_soon_as_it_is_whole(name, first, second):
    parser = output_of(name).parser("r")
    assert parser.push(first[:-1]) == []
    assert [(call.name, call.arguments_json) for call in parser.push(first[-1])] == [
        ("f", '{"a": 1}')
    ]


@each_answer
def test_a_call_that_is_cut_off_anywhere_is_text(name, first, second):
    for end in range(len(first)):
        assert parse(output_of(name), [first[:end]]) == Parsed(first[:end])
    assert parse(output_of(name), [first, second[:9]]) == Parsed(second[:9], calls=(F,))


@each_answer
@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_text_is_parsed_alike_wherever_it_is_cut(name, first, second, data):
    output = output_of(name, reasoning=THINK, in_reasoning=data.draw(st.booleans()))
    whole = first + second
    ends = st.integers(0, len(whole))
    words = st.sampled_from([*output.markers, first, whole, " " * 70, *'\n\\"{}[<aé'])
    fragments = words | ends.map(lambda end: whole[:end]) | ends.map(lambda at: whole[at:])
    text = "".join(data.draw(st.lists(fragments, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    parsed = parse(output, [text])
    assert parse(output, pieces) == parse(output, text) == parsed
    if not (parsed.calls or output.in_reasoning or "<think>" in text):
        assert parsed.text == text


@pytest.mark.parametrize(
    "inside",
    [
        '{"name": "f", "arguments": {"a": }}',
        '{"name": "f", "arguments": {"a": 1}',
        '{"name": "f", "arguments": [1]}',
        '{"name": 3}',
        '{"name": "f", "arguments": {"a": NaN}}',
        r'{"name": "f", "arguments": {"a": "\ud800"}}',
        r'{"name": "\ud800"}',
        '{"name": "f", "arguments": {"a": ' + "[" * 3000 + "]" * 3000 + "}}",
        "f<arg_key>a</arg_key>",
    ],
    ids=range(9),
)
def test_a_malformed_call_is_text_and_the_next_is_still_read(inside):
    text = f"So:\n<tool_call>{inside}</tool_call>"
    assert parse(output_of(), [text + CALL_G]) == Parsed(text, calls=(G,))


@pytest.mark.parametrize(
    ("answer", "fields", "parsed"),
    [
        (f"One.\n\n{CALL_F}\nTwo. ", {}, Parsed("One.\nTwo. ", calls=(F,))),
        ("  a <think>b</think>\n", {}, Parsed("  a <think>b</think>\n")),
        ("a\n</think>\n\n  b", {"in_reasoning": True}, Parsed("  b", "a")),
        ("<think>a</think>b", {"in_reasoning": True}, Parsed("b", "a")),
        (f"<think>{CALL_F} </thi", {}, Parsed("", f"{CALL_F} </thi")),
        (f"<think>a</think>{CALL_F}", {"calls": None}, Parsed(CALL_F, "a")),
        (CALL_F + CALL_G, {"single_call": True}, Parsed(calls=(F,))),
        (CALL_G, {"tools": {}}, Parsed(calls=(G,))),
        (CALL_G, {"tools": {"f": {}}, "only_these": True}, Parsed(CALL_G)),
        (f'"{CALL_F}', {"calls_or_text": True}, Parsed(f'"{CALL_F}')),
    ],
    ids=range(10),
)
def test_text_reasoning_and_calls_are_told_apart(answer, fields, parsed):
    assert parse(output_of(reasoning=THINK, **fields), answer) == parsed


@pytest.mark.parametrize("text", ['{"name": "Bob", "parameters": {}}', '{"name": "f"} or so'])
def test_llama_s_answer_in_json_is_no_call(text):
    assert parse(output_of("llama3"), text) == Parsed(text)


def test_text_and_reasoning_are_not_held_back():
    parser = output_of(reasoning=THINK).parser("r")
    pieces = ["<think>", "a", " b", "</think>", "c", " <", "b"]
    expected = [[], [Reasoning("a")], [Reasoning(" b")], [], ["c"], [], [" <b"]]
    assert [parser.push(piece) for piece in pieces] == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n 12\n", "\n 12\n"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/zip"}, {"type": "array"}]}, "75001", "75001"),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "75001", "75001"),
        ({"$ref": "#/$defs/loop"}, "x", "x"),
        ({"type": {}, "enum": 3}, "1", "1"),
        ({}, '{"a": [1]}', {"a": [1]}),
        (None, "NaN", "NaN"),
    ],
)
def test_qwen3_coder_s_values_are_typed_by_the_schema(schema, text, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 2}
    tool = {"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}, "loop": loop}}
    answer = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert parse(output_of("qwen3-coder", tools={"f": tool}), answer).calls == (
        ("f", {"a": value}),
    )


def test_a_call_over_the_limit_is_let_go_as_text(monkeypatch):
    monkeypatch.setattr(reader, "MAX_CALL_CHARS", 100)
    start = '<tool_call>{"name": "' + "f" * 200
    assert "".join(output_of().parser("r").push(start)) == start
    for pieces in ([start + CALL_G], start + CALL_G):
        assert parse(output_of(), pieces) == Parsed(start, calls=(G,))


def test_ids_follow_from_the_request_the_prompt_and_the_place_of_the_call():
    def ids(request_id, prompt):
        parser = output_of(prompt_digest=prompt).parser(request_id)
        return [call.id for call in parser.push(CALL_F * 2)]

    assert ids("a", b"x") == ids("a", b"x")
    assert len({*ids("a", b"x"), *ids("b", b"x"), *ids("a", b"y")}) == 6
