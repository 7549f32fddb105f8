"""What clients of OpenAI, vLLM and llama.cpp send becomes one Chat, with its sampling."""

import json

from baton.v1 import scheduler_pb2 as pb
from baton.v1.common_pb2 import Grammar
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT
from tests.support.rigs.scripted_calls import ADD, SHELL, STRICT_ADD, sent

NONE, REQUIRED = pb.TOOL_CHOICE_NONE, pb.TOOL_CHOICE_REQUIRED
NAMED = {"type": "function", "function": {"name": "add"}}


def shell_with(**form):
    return {"tools": [{"type": "custom", "custom": {"name": "shell", "format": form}}]}


async def chat_of(caller, scheduler, **fields):
    return (await sent(caller, scheduler, {"model": "own", "messages": HI} | fields)).chat


async def test_a_conversation_is_read_as_clients_send_it_back(caller, current):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    as_object = {"id": "c2", "index": 1, "function": {"name": "add", "arguments": {"a": "é"}}}
    custom = {"id": "c3", "type": "custom", "custom": {"name": "shell", "input": "ls"}}
    added = {"id": "m", "refusal": None, "audio": None, "annotations": [], "parsed": {"a": 1}}
    added |= {"function_call": None, "provider_specific_fields": {"refusal": None}}
    cached = {"type": "text", "text": "2", "cache_control": {"type": "ephemeral"}}
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "refusal", "refusal": "no"}]
    messages = [
        {"role": "system", "content": None},
        {"role": "user", "content": "hi", "name": "ann"},
        {"role": "assistant", "content": None, "reasoning_content": "so", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": [cached]},
        {"role": "assistant", "reasoning": "then", "tool_calls": [as_object, custom]} | added,
        {"role": "assistant", "content": parts},
    ]
    calls = [
        pb.ToolCall(id="c1", name="add", arguments_json='{"a": 1}'),
        pb.ToolCall(id="c2", name="add", arguments_json='{"a": "é"}'),
        pb.ToolCall(id="c3", name="shell", arguments_json='{"input": "ls"}'),
    ]
    assert list((await chat_of(caller, current, messages=messages)).messages) == [
        pb.ChatMessage(role="system"),
        pb.ChatMessage(role="user", content="hi", name="ann"),
        pb.ChatMessage(role="assistant", reasoning="so", tool_calls=calls[:1]),
        pb.ChatMessage(role="tool", content="2", tool_call_id="c1"),
        pb.ChatMessage(role="assistant", reasoning="then", tool_calls=calls[1:]),
        pb.ChatMessage(role="assistant", reasoning="hm", content="no"),
    ]


async def test_a_tool_keeps_the_order_of_its_schema_and_what_it_leaves_out(caller, current):
    bare = {"type": "function", "function": {"name": "now"}}
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "l[s]"}}
    shell = {"type": "custom", "custom": {"name": "shell", "format": form}}
    add, now, custom = (await chat_of(caller, current, tools=[STRICT_ADD, bare, shell])).tools
    schema = json.dumps(ADD["function"]["parameters"])
    assert add == pb.Tool(name="add", description="Adds.", parameters_json=schema, strict=True)
    assert now == pb.Tool(name="now")
    assert "l[s]" in json.loads(custom.parameters_json)["properties"]["input"]["description"]


async def test_a_custom_tool_is_held_to_its_format_where_workers_have_grammars(caller, current):
    form = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "ls"'}}
    tools = [{"type": "custom", "custom": {"name": "shell", "format": form}}]
    (held,) = (await chat_of(caller, current, tools=tools)).tools
    assert held.strict
    assert json.loads(held.parameters_json)["properties"]["input"]["pattern"] == "^(?:(?:ls))$"
    (shown,) = (await chat_of(caller, current, model="engine", tools=tools)).tools
    assert not shown.strict
    assert "pattern" not in shown.parameters_json


async def test_a_deep_value_as_a_tools_type_is_refused(caller, current):
    body = json.dumps({"model": "own", "messages": HI, "tools": [{"type": "@"}]})
    for depth in range(900, 1000, 10):
        got = await caller.post(CHAT, body.replace('"@"', "[" * depth + "]" * depth).encode())
        assert got.status == 400


async def test_every_form_of_tool_choice(caller, current):
    def allowed(mode, *tools):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        return {"tool_choice": choice}

    for fields, expected in [
        ({}, (0, [], False)),
        ({"tool_choice": "auto", "parallel_tool_calls": False}, (0, [], True)),
        ({"tool_choice": "none"}, (NONE, [], False)),
        ({"tool_choice": "required", "parallel_tool_calls": True}, (REQUIRED, [], False)),
        ({"tool_choice": NAMED}, (REQUIRED, ["add"], True)),
        ({"tool_choice": SHELL}, (REQUIRED, ["shell"], True)),
        (allowed("auto", NAMED), (0, ["add"], False)),
        (allowed("required", NAMED, SHELL), (REQUIRED, ["add", "shell"], False)),
        (allowed("auto"), (NONE, [], False)),
    ]:
        chat = await chat_of(caller, current, tools=[ADD, SHELL], **fields)
        assert (chat.tool_choice, list(chat.allowed_tools), chat.single_call) == expected, fields


async def test_the_older_functions_are_tools_whose_results_find_their_calls(caller, current):
    asked = {"role": "assistant", "content": None, "function_call": {"name": "add"}}
    messages = [*HI, asked, {"role": "function", "name": "add", "content": "3"}]
    legacy = {"functions": [ADD["function"]], "function_call": {"name": "add"}}
    chat = await chat_of(caller, current, messages=messages, **legacy)
    assert (chat.tools[0].name, chat.tool_choice, chat.single_call) == ("add", REQUIRED, True)
    (call,), result = chat.messages[1].tool_calls, chat.messages[2]
    assert call.id and (result.role, result.tool_call_id) == ("tool", call.id)


async def test_each_way_to_ask_for_a_form_is_a_grammar(caller, current):
    schema = {"type": "integer"}
    fits, any_object = (Grammar(json_schema=json.dumps(s)) for s in (schema, {"type": "object"}))
    regex, choices = Grammar(regex="a+"), Grammar(choices={"texts": ["a", "b"]})
    for fields, expected in [
        ({"response_format": {"type": "json_object"}}, any_object),
        ({"response_format": {"type": "json_object", "schema": schema}}, fits),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, fits),
        ({"response_format": {"type": "text"}, "json_schema": schema}, fits),
        ({"guided_json": json.dumps(schema), "guided_decoding_backend": "xgrammar"}, fits),
        ({"structured_outputs": {"json": schema, "disable_any_whitespace": False}}, fits),
        ({"structured_outputs": {"json_object": True, "regex": None}}, any_object),
        ({"structured_outputs": {"regex": "a+"}}, regex),
        ({"guided_regex": "a+", "grammar": ""}, regex),
        ({"structured_outputs": {"choice": ["a", "b"]}}, choices),
        ({"guided_choice": ["a", "b"]}, choices),
        ({"guided_grammar": 'start: "a"'}, Grammar(lark='start: "a"')),
    ]:
        for path, usual in [(CHAT, {"messages": HI}), (TEXT, {"prompt": "a"})]:
            request = await sent(caller, current, {"model": "own"} | usual | fields, path)
            assert request.sampling.grammar == expected, fields


async def test_the_fields_of_other_servers_are_served_as_tokens_even_before_one(caller, current):
    fields = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    fields |= {"min_p": 0.1, "logit_bias": {"5": -3.5, "6": 500}, "cache_salt": "mine"}
    fields |= {"echo": True, "verbosity": "low", "seed": -1, "n_predict": 7, "cache_prompt": True}
    fields |= {"continue_final_message": True, "add_generation_prompt": False}
    fields |= {"messages": [*HI, {"role": "assistant", "content": "Well"}]}
    for model in ("own", "engine"):
        request = await sent(caller, current, fields | {"model": model})
        chat, sampling = request.chat, request.sampling
        assert json.loads(chat.template_kwargs_json) == {"enable_thinking": False}
        assert (chat.reasoning_effort, chat.continue_last) == ("low", True)
        assert (sampling.min_p, dict(sampling.logit_bias)) == (0.1, {5: -3.5, 6: 100})
        assert (request.cache_salt, request.any_seed, sampling.max_tokens) == ("mine", True, 7)
    body = {"model": "own", "prompt": "a", "logit_bias": [[5, False], [6, 1]], "n_predict": -1}
    sampling = (await sent(caller, current, body, TEXT)).sampling
    assert dict(sampling.logit_bias) == {5: -100, 6: 1} and not sampling.HasField("max_tokens")


async def test_what_is_malformed_is_named(caller, current):
    def said(**fields):
        return {"messages": [{"role": "assistant", "content": ""} | fields]}

    def tool(**fields):
        return {"tools": [{"type": "function", "function": {"name": "f"} | fields}]}

    for fields, start in [
        ({"tools": "add"}, "tools must"),
        ({"tools": [{"type": "function"}]}, "tools[0].function must"),
        ({"tools": [ADD, {"type": "web_search"}]}, "tools[1].type must"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].custom.name must"),
        (shell_with(type="grammar"), "tools[0].custom.format.grammar must"),
        (shell_with(type="regex"), "tools[0].custom.format.type must"),
        (shell_with(grammar={"syntax": "ebnf"}), "tools[0].custom.format.grammar.syntax must"),
        ({"tools": [ADD, ADD]}, "tools[1].name is 'add'"),
        (tool(parameters=[]), "tools[0].function.parameters must"),
        (tool(parameters={"maximum": float("inf")}), "tools[0].function.parameters has"),
        (tool(strict="yes"), "tools[0].function.strict must"),
        (tool(description="\ud800"), "messages must"),
        (tool() | {"tool_choice": NAMED}, "tool_choice names 'add'"),
        (tool() | {"tool_choice": "always"}, "tool_choice must"),
        (tool() | {"tool_choice": {"type": "function"}}, "tool_choice must"),
        (tool() | {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools must"),
        (tool() | {"functions": [{"name": "g"}]}, "functions is"),
        ({"tool_choice": "required"}, "tool_choice requires a call"),
        (said(tool_calls=[{}]), "messages[0].tool_calls[0].function.name must"),
        (said(tool_calls="x"), "messages[0].tool_calls must"),
        (said(reasoning_content=1), "messages[0].reasoning_content must"),
        ({"response_format": "json"}, "response_format must"),
        ({"response_format": {"type": "xml"}}, "response_format.type must"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema must"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex cannot go with guided_ch"),
        ({"guided_choice": []}, "guided_choice must"),
        ({"grammar": "root ::= ("}, "grammar is not valid"),
        ({"grammar": "root ::= unknown"}, "grammar is not valid"),
        ({"grammar": "a ::= b\n" * 129}, "grammar has 129 rules"),
        ({"grammar": "x" * 20_000}, "grammar has 20,000 characters"),
        ({"logit_bias": {"word": 1}}, "logit_bias must"),
        ({"logit_bias": {"1": float("nan")}}, "logit_bias must"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias has 1,025"),
        ({"chat_template_kwargs": "x"}, "chat_template_kwargs must"),
        ({"continue_final_message": True}, "the last message must"),
    ]:
        got = await caller.post(CHAT, {"model": "own", "messages": HI} | fields)
        assert got.status == 400 and got.error["message"].startswith(start), (start, got.data)
    assert current.starts.empty()
