"""What a Responses body becomes, and what is refused."""

import json

import pytest

from baton.gateway.http.errors import ApiError
from baton.gateway.responses import reasoning
from baton.gateway.responses.request import translate
from baton.v1.scheduler_pb2 import ModelOffer

OWN = ModelOffer(tokens=True, chat=True, tools=True, grammar=True)
ENGINE = ModelOffer(tokens=True, chat=True, tools=True, passthrough=True)
CLOSED = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"type": "string", "enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
ADD, RUN = {"type": "function", "name": "add"}, {"type": "custom", "name": "run"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [ADD, RUN]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "low"}


def chat(offer=OWN, **body):
    return translate({"input": "hi"} | body, offer).body


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def call(call_id, name="add", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def grammar(syntax, definition):
    return RUN | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def test_a_plain_request_is_a_plain_chat():
    harmless = {"store": True, "metadata": {"a": "b"}, "prompt_cache_key": "k", "tools": []}
    harmless |= {"background": False, "previous_response_id": None, "client_metadata": {"a": 1}}
    assert chat(**harmless) == {"messages": [{"role": "user", "content": "hi"}]}


def test_instructions_and_the_first_developer_messages_are_one_system_message():
    roles = ["developer", "system", "user", "developer"]
    items = [{"role": role, "content": [{"type": "input_text", "text": role}]} for role in roles]
    assert chat(instructions="Be brief.", input=items)["messages"] == [
        {"role": "system", "content": "Be brief.\n\ndeveloper\n\nsystem"},
        {"role": "user", "content": "user"},
        {"role": "system", "content": "developer"},
    ]


def test_the_items_of_a_turn_are_one_message_followed_by_its_results():
    items = [
        {"role": "user", "content": "hi"},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Also:"}], "id": "m"},
        {"type": "custom_tool_call", "call_id": "b", "namespace": "f", "name": "r", "input": "ls"},
        {"type": "function_call_output", "call_id": "a", "output": "3"},
        {
            "type": "custom_tool_call_output",
            "call_id": "b",
            "output": [{"type": "input_text", "text": "x"}],
        },
        {"role": "assistant", "content": "Done."},
        {"role": "assistant", "content": "More?"},
    ]
    calls = [call("a"), call("b", "f__r", '{"input": "ls"}')]
    assert chat(input=items)["messages"][1:] == [
        {"role": "assistant", "content": "Also:", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "3"},
        {"role": "tool", "tool_call_id": "b", "content": "x"},
        {"role": "assistant", "content": "Done."},
        {"role": "assistant", "content": "More?"},
    ]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"encrypted_content": reasoning.encode("all of it ✓")}, "all of it ✓"),
        ({"content": [{"type": "reasoning_text", "text": "content"}]}, "content"),
        ({"encrypted_content": "gAAAA-another-provider"}, "summary"),
    ],
)
def test_reasoning_comes_from_the_fullest_field_that_can_be_read(fields, text):
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "summary"}]} | fields
    assert chat(input=[item])["messages"][0]["reasoning_content"] == text


def test_the_context_current_turn_leaves_out_earlier_reasoning():
    turn = [{"role": "user", "content": "hi"}, {"type": "reasoning", "content": [{"text": "Hm."}]}]
    messages = chat(input=turn * 2, reasoning={"context": "current_turn"})["messages"]
    assert [m.get("reasoning_content") for m in messages] == [None, None, None, "Hm."]


def test_media_go_to_an_engine_as_the_parts_of_chat_completions():
    file = {"type": "input_file", "file_data": "AA==", "filename": "a.pdf"}
    audio = {"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AA=="}
    given = user({"type": "input_text", "text": "What?"}, IMAGE, file, audio)
    assert chat(ENGINE, input=given)["messages"][0]["content"] == [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": IMAGE["image_url"], "detail": "low"}},
        {"type": "file", "file": {"file_data": "AA==", "filename": "a.pdf"}},
        {"type": "input_audio", "input_audio": {"data": "AA==", "format": "mp3"}},
    ]
    with pytest.raises(ApiError) as refusal:
        chat(ENGINE, input=user(IMAGE | {"file_id": "file-1"}))
    assert refusal.value.param == "input[0].content[0].file_id"


def test_settings_get_their_names_in_chat_completions_and_others_are_kept():
    text = {"format": {"type": "json_schema", "name": "w", "schema": CLOSED}, "verbosity": "low"}
    body = chat(
        max_output_tokens=9,
        reasoning={"effort": "none"},
        text=text,
        top_k=3,
        include=["message.output_text.logprobs"],
        temperature=0,
    )
    del body["messages"]
    assert body == {
        "max_tokens": 9,
        "reasoning_effort": "none",
        "verbosity": "low",
        "top_k": 3,
        "logprobs": True,
        "top_logprobs": 0,
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": CLOSED}},
    }


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("auto", None),
        ("none", "none"),
        ("required", "required"),
        (ADD, named("add")),
        (RUN | {"namespace": "files"}, named("files__run")),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [FILES]},
            {
                "type": "allowed_tools",
                "allowed_tools": {
                    "mode": "auto",
                    "tools": [named("files__add"), named("files__run")],
                },
            },
        ),
    ],
)
def test_each_form_of_tool_choice_is_translated(given, wanted):
    assert chat(tools=[ADD, FILES], tool_choice=given).get("tool_choice") == wanted


def test_a_namespace_is_described_once_and_an_item_can_bring_tools():
    items = [{"type": "additional_tools", "role": "developer", "tools": [ADD]}, *user()]
    functions = [tool["function"] for tool in chat(tools=[FILES], input=items)["tools"]]
    assert [each["name"] for each in functions] == ["files__add", "files__run", "add"]
    assert json.dumps(functions).count("On disk.") == 1


@pytest.mark.parametrize(
    ("offer", "fields", "strict"),
    [
        (OWN, {"parameters": CLOSED}, True),
        (OWN, {"parameters": CLOSED, "strict": False}, False),
        (OWN, {"parameters": CLOSED | {"required": ["city"]}}, False),
        (OWN, {"parameters": CLOSED | {"description": "x" * 2**15}}, False),
        (OWN, {"parameters": CLOSED | {"not": {}}}, False),
        (OWN, {"parameters": {"type": "object"}, "strict": True}, True),
        (ENGINE, {"parameters": CLOSED}, False),
        (ENGINE, {"parameters": CLOSED, "strict": True}, True),
    ],
)
def test_a_function_is_strict_unasked_only_where_that_changes_nothing_else(offer, fields, strict):
    translation = translate({"input": "hi", "tools": [ADD | fields]}, offer)
    assert translation.body["tools"][0]["function"].get("strict", False) is strict
    assert json.loads(translation.notes.echoed_json)["tools"][0]["strict"] is strict


@pytest.mark.parametrize(
    ("offer", "tool", "held"),
    [
        (OWN, grammar("regex", "[ab]+"), True),
        (OWN, grammar("lark", 'start: "a"+'), True),
        (OWN, grammar("lark", 'start: "a" | "(" start ")"'), False),
        (ENGINE, grammar("lark", 'start: "a"+'), False),
    ],
)
def test_a_custom_tools_format_is_shown_to_the_model_and_held_where_it_can_be(offer, tool, held):
    function = chat(offer, tools=[tool])["tools"][0]["function"]
    assert json.dumps(tool["format"]["definition"])[1:-1] in json.dumps(function)
    assert function.get("strict", False) is held


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"conversation": {"id": "c"}}, "conversation", "previous_response_id"),
        ({"background": True}, "background", "stream it"),
        ({"input": [{"id": "msg_1"}]}, "input[0].id", "item_reference"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input[0].id", "previous_response_id"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "'web_search_call'"),
        ({"tools": [ADD, {"type": "web_search"}]}, "tools[1].type", "'web_search'"),
        ({"tools": [FILES | {"tools": [FILES]}]}, "tools[0].tools[0].type", "'namespace'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "'file_search'"),
        ({"input": user(IMAGE)}, "input[0].content[0].type", "'input_image'"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"n": 2}, "n", "one answer"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "standard"),
    ],
)
def test_what_baton_cannot_do_is_refused_by_name(body, param, words):
    with pytest.raises(ApiError) as refusal:
        chat(**body)
    error = refusal.value
    assert (error.status, error.code, error.param) == (400, "unsupported_parameter", param)
    assert words in error.message


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": {}}, "input"),
        ({"input": user() * 65_537}, "input"),
        ({"input": ["hi"]}, "input[0]"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": user({"type": "input_text"})}, "input[0].content[0].text"),
        ({"input": [{"type": "function_call_output", "call_id": "a"}]}, "input[0].call_id"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "baton.v1.é"}]},
            "input[0].encrypted_content",
        ),
        ({"tools": [ADD | {"name": f"f{n}"} for n in range(1025)]}, "tools[1024]"),
        ({"tools": [ADD | {"description": "x" * 2**21}]}, "tools"),
        ({"tools": [ADD, ADD]}, "tools[1].name"),
        ({"tools": [named("add")]}, "tools[0].name"),
        ({"tools": [ADD | {"parameters": []}]}, "tools[0].parameters"),
        ({"tools": [grammar("lark", "start: nothing")]}, "tools[0].format.definition"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [ADD], "tool_choice": RUN}, "tool_choice.name"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"include": ["everything"]}, "include"),
        ({"metadata": {"a": "b" * 513}}, "metadata"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"truncation": "middle"}, "truncation"),
    ],
)
def test_a_malformed_field_is_named_by_its_path(body, param):
    with pytest.raises(ApiError) as refusal:
        chat(**body)
    assert (refusal.value.code, refusal.value.param) == ("invalid_value", param)


def paths(value, path=()):
    yield path
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    for key, each in inner:
        yield from paths(each, (*path, key)) if isinstance(each, dict | list) else [(*path, key)]


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def test_no_value_in_any_place_is_worse_than_a_400():
    body = {
        "input": [
            *user(IMAGE, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
            {"type": "reasoning", "summary": [{"text": ""}], "encrypted_content": "x"},
            {"type": "custom_tool_call", "call_id": "a", "name": "run", "input": ""},
            {"type": "custom_tool_call_output", "call_id": "a", "output": ""},
        ],
        "tools": [ADD | {"parameters": CLOSED}, grammar("lark", 'start: "a"'), FILES],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [ADD, FILES]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto", "context": "current_turn"},
        "include": ["reasoning.encrypted_content"],
        "metadata": {"a": "b"},
    }
    offer = ModelOffer(grammar=True, passthrough=True)
    translate(body, offer)
    for path in list(paths(body))[1:]:
        for odd in (None, True, 7, float("nan"), "", "\ud800", [], [[]], {}, {"type": []}):
            try:
                translate(replaced(body, path, odd), offer)
            except ApiError as error:
                assert error.status == 400
