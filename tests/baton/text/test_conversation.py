"""What a template is given. tests/integration/test_chat_templates.py has real ones."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models

from baton.text import Codec
from baton.text.formats.output import OutputFormat
from baton.text.formats.registry import TOOL_FORMATS
from baton.text.prompts import InvalidField
from baton.v1 import worker_pb2
from baton.v1.scheduler_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED
from tests.support.tool_caller.chats import QUESTION, Model, called, chat_of, function

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
ECHO = "{# tool_calls #}{{ {'messages': messages, 'tools': tools, 'x': x | default(0)} | tojson }}"
# As strict as Mistral's older ones: short ids, one system message, and turns that alternate.
STRICT = """
{%- set ns = namespace(user_next=true) %}
{{- tools | map(attribute='function.name') | join if tools }}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}
  {%- if m.role in ('user', 'assistant') and not m.tool_calls %}
    {%- if (m.role == 'user') != ns.user_next %}{{ raise_exception('must alternate') }}{% endif %}
    {%- set ns.user_next = not ns.user_next %}
  {%- endif %}
  {%- for c in m.tool_calls %}
    {%- if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}
    {{- '[TOOL_CALLS] [' if loop.first else ', ' }}
    {{- (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ']' if loop.last }}
  {%- else %}|{{ m.tool_call_id or m.role }}: {{ m.content }}
  {%- endfor %}
{%- endfor %}"""
TOOLS = [function("f")]
CALLING = {"role": "assistant", "content": "", "tool_calls": [called("toolu_1", "f", {"a": "é"})]}
RESULT = {"role": "tool", "content": "3", "tool_call_id": "toolu_1", "name": "f"}


def said(role, content):
    return {"role": role, "content": content}


def test_a_template_gets_what_it_would_get_from_transformers():
    tools = [function("f", {"type": "object"}, "", strict=False), function("g")]
    messages = [*QUESTION, CALLING, RESULT, said("system", "Late.")]
    chat = chat_of(messages, tools, template_kwargs_json='{"x": [1]}')
    text = Model(ECHO, tool_format="hermes").render(chat)
    assert json.loads(text) == {"messages": messages, "tools": tools, "x": [1]}


def test_a_strict_template_is_given_an_agent_s_chat_in_the_form_that_it_takes():
    opening = [said("system", "a"), said("developer", "b"), said("user", "c"), said("user", "d")]
    model = Model(STRICT, special=["[TOOL_CALLS]"])
    text = model.render(chat_of([*opening, CALLING, RESULT, said("system", "e")], TOOLS))
    call = r'\[TOOL_CALLS\] \[{"name": "f", "arguments": {"a": "é"}, "id": "(\w{9})"}\]'
    assert re.fullmatch(rf"f\|system: a\n\nb\|user: c\n\nd{call}\|\1: 3\n\ne", text)
    forced = model.tokenize(chat_of(tools=TOOLS, tool_choice=TOOL_CHOICE_REQUIRED))
    answer = '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abcdefghi"}, {"name": "f", '
    assert model.allows(forced, answer := answer + '"arguments": {}}]')
    assert model.read(forced, answer).calls == (("f", {}),) * 2


def test_a_second_template_is_for_chats_with_tools():
    model = Model(PLAIN, tool_template=STRICT)
    assert model.codec.takes_tools
    assert model.render(chat_of()) == "user: Go on.|"
    assert model.render(chat_of(tools=TOOLS)) == "f|user: Go on."


def test_tools_that_may_not_be_called_are_served_by_any_template():
    chat = chat_of(tools=TOOLS, tool_choice=TOOL_CHOICE_NONE)
    assert Model(PLAIN).render(chat) == "user: Go on.|"
    assert Model(STRICT).render(chat) == "f|user: Go on."
    assert Model(STRICT).tokenize(chat).output is None


@pytest.mark.parametrize(("begun", "state"), [("So", None), ("<think>So", True), ("", False)])
def test_a_continued_answer_reasons_only_if_it_may_still(begun, state):
    model = Model(PLAIN, reasoning_format="think")
    chat = chat_of([*QUESTION, said("assistant", begun)], continue_last=True)
    assert model.render(chat) == f"user: Go on.|assistant: {begun}"
    output = model.tokenize(chat).output
    assert (output and output.in_reasoning) is state


BAD_CALL = CALLING | {"tool_calls": [called("1", "f", "{")]}


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        (PLAIN, {"tools": TOOLS}, "tools cannot be used, as .* has no place.*--chat-template"),
        (ECHO, {"tools": TOOLS}, "tools cannot be used, as the format .*--tool-format"),
        (PLAIN, {"messages": [CALLING]}, r"no place for the tool calls of messages\[0\]"),
        (ECHO, {"messages": [BAD_CALL]}, r"arguments of messages\[0\].tool_calls\[0\] must be"),
        (STRICT, {"tools": [function("f", [])]}, r"parameters of tools\[0\] must be a JSON object"),
        (ECHO, {"template_kwargs_json": "3"}, "template_kwargs_json must be a JSON object"),
        (ECHO, {"template_kwargs_json": '{"messages": []}'}, "'messages' is Baton's to set"),
        (ECHO, {"template_kwargs_json": '{"bos_token": ""}'}, "'bos_token' is Baton's to set"),
        (ECHO, {"template_kwargs_json": r'{"x": "\ud800"}'}, "cannot be tokenized"),
        (ECHO, {"messages": []}, "at least 1 message"),
        (ECHO, {"messages": [said("", "a")]}, "role must not be empty"),
        (ECHO, {"messages": [CALLING | {"role": "user"}]}, "must be the assistant's"),
        (ECHO, {"continue_last": True}, "last message must be the assistant's"),
        (ECHO, {"tools": TOOLS * 2}, r"tools\[1\].name is 'f', as is an earlier"),
        (ECHO, {"tools": TOOLS * 1025}, "1,025 tools, and the limit is 1,024"),
        (ECHO, {"tool_choice": TOOL_CHOICE_REQUIRED}, "there are no tools"),
        (ECHO, {"tools": TOOLS, "allowed_tools": ["g"]}, "names 'g', which is not among"),
    ],
    ids=range(17),
)
def test_a_chat_that_cannot_be_served_is_refused_with_the_cause(template, fields, cause):
    with pytest.raises(InvalidField, match=cause):
        Model(template).tokenize(chat_of(**fields))


def test_a_sentencepiece_decoder_spells_out_only_the_format_s_special_tokens():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "<0xE2>": 1}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[INST]"])
    codec = Codec(worker_pb2.Tokenizer(tokenizer_json=tokenizer.to_str()))
    output = OutputFormat(calls=TOOL_FORMATS.named("mistral")())
    for given, text in ((output, " a[TOOL_CALLS] a\ufffd"), (None, " a a\ufffd")):
        decoder = codec.decoder([0], given)
        assert "".join([*map(decoder.push, [0, 3, 2, 0, 1]), decoder.flush()]) == text
