"""What a Messages request means in Chat Completions."""

import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.gateway.anthropic import signatures
from baton.gateway.anthropic.request import translate
from baton.gateway.http.errors import ApiError

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD, SUBTRACT = ({"name": name, "input_schema": SCHEMA} for name in ("add", "subtract"))
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PNG_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def said(role, *blocks, **more):
    content = [text(each) if isinstance(each, str) else each for each in blocks]
    return {"role": role, "content": content, **more}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "add", "input": {"a": "é"}}


def result(call_id, content="3", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


HI, CALL = said("user", "hi"), said("assistant", use("a"))


def chat(*messages, **fields):
    return translate({"max_tokens": 9, "messages": list(messages or [HI])} | fields, None).body


def turns(*messages, **fields):
    return [(each["role"], each["content"]) for each in chat(*messages, **fields)["messages"]]


def tool_names(*messages, **fields):
    return [tool["function"]["name"] for tool in chat(*messages, **fields).get("tools", [])]


def reminder(words):
    return f"<system-reminder>\n{words}\n</system-reminder>"


def test_a_plain_request_asks_for_nothing_more_than_a_plain_chat():
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    ignored = {"metadata": {"user_id": "u"}, "context_management": {"edits": []}, "new": 1}
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 3, "seed": 7, "stream": True}
    sampling |= {"frequency_penalty": 1, "logit_bias": {"5": 2}, "stop_token_ids": [9]}
    body = chat(
        said("user", text("hi", **cached)),
        system=[text("Be", **cached), text("brief.")],
        stop_sequences=["x"],
        tools=[],
        **cached | ignored | sampling,
    )
    messages = [{"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "hi"}]
    assert body == {"messages": messages, "max_tokens": 9, "stop": ["x"]} | sampling


def test_messages_of_one_role_in_a_row_are_one_turn():
    messages = [HI, HI, said("assistant", "a", "b"), said("assistant", "c"), HI]
    assert turns(*messages) == [("user", "hi\nhi"), ("assistant", "ab\nc"), ("user", "hi")]


def test_results_follow_their_calls_and_the_user_shows_their_images():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "from elsewhere"}
    redacted = {"type": "redacted_thinking", "data": "xyz"}
    asking = said("assistant", thought, redacted, "Wait.", use("a"), use("b"))
    first = said("user", "See:", result("a", [text("one"), PNG, text("two")]))
    second = said("user", result("b", "no such file", is_error=True))
    function = {"name": "add", "arguments": '{"a": "é"}'}
    calls = [{"id": each, "type": "function", "function": function} for each in "ab"]
    assert chat(HI, asking, first, second)["messages"][1:] == [
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "one\ntwo", "tool_call_id": "a"},
        {"role": "tool", "content": "Error: no such file", "tool_call_id": "b"},
        {"role": "user", "content": [text("See:"), PNG_PART]},
    ]


@pytest.mark.parametrize(
    "signature, reasoning",
    [
        (signatures.carrying("Hm, é."), "Hm, é."),
        (signatures.carrying("Hm, é.")[:-3], None),
        (signatures.SHOWN, None),
        ("é from elsewhere", None),
    ],
)
def test_omitted_thinking_is_read_back_from_its_signature(signature, reasoning):
    thought = {"type": "thinking", "thinking": "", "signature": signature}
    message = chat(HI, said("assistant", thought, "So."), HI)["messages"][1]
    assert message.get("reasoning_content") == reasoning


def test_documents_and_search_results_of_text_stay_text():
    source = {"type": "text", "media_type": "text/plain", "data": "Words."}
    document = {"type": "document", "source": source, "title": "T", "context": "C"}
    found = {"type": "search_result", "source": "S", "title": "T", "content": [text("Found.")]}
    ((_, content),) = turns(said("user", document, found, "Why?"))
    assert content.split("\n") == [
        *("<document>", "title: T", "context: C", "Words.", "</document>"),
        *("<search_result>", "title: T", "source: S", "Found.", "</search_result>", "Why?"),
    ]


def test_a_pdf_and_the_images_of_a_document_are_parts_for_a_server():
    pdf = {"type": "base64", "media_type": "application/pdf", "data": "AA=="}
    sources = (pdf, {"type": "content", "content": [PNG]})
    ((_, parts),) = turns(said("user", *({"type": "document", "source": s} for s in sources)))
    assert parts[1]["file"]["file_data"] == "data:application/pdf;base64,AA=="
    assert parts[4] == PNG_PART


def test_the_billing_line_of_claude_code_stays_out_of_the_prompt():
    line = "x-anthropic-billing-header: cc_version=2.1.358.81b; cc_entrypoint=cli;"
    for system in ([text(line), text("Be brief.")], f"{line}\nBe brief."):
        assert turns(system=system) == [("system", "Be brief."), ("user", "hi")]
    assert turns(system=line) == [("user", "hi")]


def test_a_later_system_message_joins_the_turn_before_it_so_that_the_prefix_stays():
    first = [said("system", "A"), HI, said("system", "B")]
    second = [*first, CALL, said("user", result("a")), said("system", "C")]
    assert turns(*first, system="S") == [("system", "S\nA"), ("user", f"hi\n{reminder('B')}")]
    later = [("assistant", ""), ("tool", f"3\n{reminder('C')}")]
    assert turns(*second, system="S") == turns(*first, system="S") + later


def test_a_system_message_can_be_cleared_by_the_next_user_message():
    messages = [HI, said("system", "A", clear_at="next_user_message")]
    assert turns(*messages) == [("user", f"hi\n{reminder('A')}")]
    assert turns(*messages, said("assistant", "a"), HI)[0] == ("user", "hi")


def test_a_last_message_of_the_assistant_is_continued_unless_it_is_empty():
    body = chat(HI, said("assistant", "It is"))
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
    assert chat(HI, {"role": "assistant", "content": ""}) == chat(HI)


def test_a_tool_is_a_function_with_its_examples_in_the_description():
    tool = ADD | {"description": "Adds.", "strict": True, "input_examples": [{"a": 1}]}
    description = 'Adds.\nExample input: {"a": 1}'
    assert [each["function"] for each in chat(tools=[tool, SUBTRACT])["tools"]] == [
        {"name": "add", "description": description, "parameters": SCHEMA, "strict": True},
        {"name": "subtract", "parameters": SCHEMA},
    ]


@pytest.mark.parametrize(
    "choice, expected",
    [
        ({"type": "auto"}, "auto"),
        ({"type": "any"}, "required"),
        ({"type": "none"}, "none"),
        ({"type": "tool", "name": "add"}, {"type": "function", "function": {"name": "add"}}),
    ],
)
def test_every_form_of_tool_choice(choice, expected):
    body = chat(tools=[ADD], tool_choice=choice)
    assert (body["tool_choice"], "parallel_tool_calls" in body) == (expected, False)
    single = chat(tools=[ADD], tool_choice=choice | {"disable_parallel_tool_use": True})
    assert single == body | {"parallel_tool_calls": False}


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it():
    tools = [SUBTRACT | {"defer_loading": True}, ADD]
    found = said("user", result("a", [{"type": "tool_reference", "tool_name": "subtract"}]))
    assert tool_names(tools=tools) == ["add"]
    assert tool_names(HI, CALL, found, tools=tools) == ["add", "subtract"]


def test_system_messages_add_and_remove_tools():
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SUBTRACT}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "add"}}
    assert tool_names(HI, said("system", added), tools=[ADD]) == ["add", "subtract"]
    assert tool_names(HI, said("system", added, removed), tools=[ADD]) == ["subtract"]


def test_thinking_and_effort_reach_the_template():
    high = {"output_config": {"effort": "high"}}
    on = chat(thinking={"type": "enabled", "budget_tokens": 1024}, **high)
    assert (on["chat_template_kwargs"]["enable_thinking"], on["reasoning_effort"]) == (True, "high")
    off = chat(thinking={"type": "disabled"}, **high)
    assert off["chat_template_kwargs"]["enable_thinking"] is False and "reasoning_effort" not in off
    lowered = said("system", output_config={"effort": "low"})
    assert chat(HI, lowered, **high)["reasoning_effort"] == "low"


def test_an_output_format_is_a_schema_under_both_its_names():
    wanted = {"type": "json_schema", "schema": SCHEMA}
    body = chat(output_config={"format": wanted})
    assert body["response_format"]["json_schema"]["schema"] == SCHEMA
    assert chat(output_format=wanted) == body


def with_block(block):
    return {"messages": [said("user", block)]}


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"max_tokens": -1}, "max_tokens must be a whole number from 0"),
        ({"messages": []}, "messages must have at least one"),
        ({"messages": [{"role": "tool"}]}, "messages.0.role must be one of user,"),
        ({"messages": [{"role": "user"}]}, "messages.0.content is required"),
        ({"messages": [HI, CALL]}, "messages.1.content.0 is a tool_use block with no tool_result"),
        ({"messages": [HI, CALL, HI]}, "messages.1.content.0 is a tool_use block with no"),
        ({"messages": [HI, CALL, CALL]}, "messages.2.content.0.id must not be"),
        (with_block(result("b")), "messages.0.content.0.tool_use_id 'b' has no unanswered"),
        (with_block({"type": "text"}), "messages.0.content.0.text must be a string"),
        (with_block({"type": "container_upload"}), "messages.0.content.0.type 'container_upload'"),
        (with_block(PNG | {"source": {"type": "file"}}), "messages.0.content.0.source.type 'file'"),
        ({"system": [PNG]}, "system.0.type must be one of text"),
        ({"stop_sequences": "x"}, "stop_sequences must be a list of strings"),
        ({"tools": [{"name": "add"}]}, "tools.0.input_schema must be an object"),
        ({"tools": [ADD, ADD]}, "tools.1.name 'add' is used by two tools"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "tools.0.type 'web_search_20250305' is not supported: Baton runs no hosted tools",
        ),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "tools.0.type 'bash_20250124' is not supported: define it as a custom tool",
        ),
        ({"tool_choice": {"type": "tool", "name": "x"}}, "tool_choice.name 'x' is not among"),
        ({"tool_choice": {"type": "any"}}, "tool_choice 'any' needs at least one tool"),
        ({"tool_choice": "auto"}, "tool_choice must be an object"),
        ({"thinking": {"type": "yes"}}, "thinking.type must be one of enabled,"),
        ({"output_config": {"effort": "some"}}, "output_config.effort must be one of low,"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
        ({"n": 2}, "n is not supported"),
        ({"logprobs": True}, "logprobs is not supported"),
        ({"guided_json": SCHEMA}, "guided_json is not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort 'low' is not supported"),
    ],
)
def test_a_bad_field_is_named_by_its_path(fields, words):
    with pytest.raises(ApiError) as refusal:
        chat(**fields)
    assert refusal.value.status == 400 and refusal.value.message.startswith(words)


FULL = {
    "max_tokens": 9,
    "system": [text("S")],
    "messages": [
        said("user", PNG, {"type": "document", "source": {"type": "text", "data": "D"}}),
        said("assistant", {"type": "thinking", "thinking": "", "signature": "s"}, use("a")),
        said("user", result("a", [{"type": "tool_reference", "tool_name": "add"}], is_error=True)),
        said("system", "A", clear_at="never", output_config={"effort": "low"}),
    ],
    "tools": [ADD | {"description": "Adds.", "strict": True, "input_examples": [{}]}],
    "tool_choice": {"type": "tool", "name": "add", "disable_parallel_tool_use": True},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"format": {"type": "json_schema", "schema": {}}},
    "stop_sequences": ["x"],
}


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.data(), st.sampled_from([None, True, 1.5, "", "\ud800", [], [None], [[]], {}, {"a": 1}]))
def test_any_value_in_any_place_is_translated_or_refused(data, value):
    body = copy.deepcopy(FULL)
    holder, key = data.draw(st.sampled_from(list(places(body))))
    holder[key] = value
    sent = copy.deepcopy(body)
    try:
        translation = translate(body, None)
        assert pickle.loads(pickle.dumps(translation)) == translation
    except ApiError as error:
        assert error.status == 400
    assert body == sent
