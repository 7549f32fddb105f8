"""The grammar of a whole answer: its reasoning, and then its calls or its text."""

from collections.abc import Mapping
from typing import Any

from baton.text.formats.base import ToolFormat, Tools
from baton.text.formats.output import OutputFormat
from baton.text.grammars import ANY_TEXT, GrammarError, GrammarTooBig, Lark, Validator, quoted
from baton.v1.common_pb2 import Grammar
from baton.v1.scheduler_pb2 import TOOL_CHOICE_REQUIRED, Chat

_ANY_ARGUMENTS = {"type": "object"}


def answer_grammar(
    chat: Chat, output: OutputFormat, given: Grammar | None, special_ids: Mapping[str, int]
) -> Grammar:
    """`given` is the caller's, for the text. Raises GrammarError."""
    validator = Validator()
    schemas = _schemas(chat, output.calls, output.tools, validator) if output.calls else {}
    try:
        source = _source(Lark(special_ids), chat, output, given, schemas)
        validator.check(source)
    except GrammarError as error:
        raise GrammarError(f"the grammar of the whole answer {error}") from None
    return Grammar(lark=source)


def _source(
    lark: Lark, chat: Chat, output: OutputFormat, given: Grammar | None, schemas: Tools
) -> str:
    forced = chat.tool_choice == TOOL_CHOICE_REQUIRED
    options = [lark.embed(given)] if given and not forced else []
    if calls := output.calls:
        rest = lark.rule(calls.grammar(lark, schemas, chat.single_call))
        if calls.bare_start:
            options.append(rest)
        if given or forced:
            options.append(f"{lark.text(calls.opener)} {rest}")
        else:
            text = _free_text(output, calls)
            options += [
                lark.without(calls.opener, text),
                f"{lark.until(calls.opener, text)} {rest}",
            ]
    return lark.source(f"{_reasoning(lark, output)} {lark.either(options)}")


def _reasoning(lark: Lark, output: OutputFormat) -> str:
    if output.reasoning is None:
        return ""
    rest = rf"{lark.until(output.reasoning.closer)} /\n\n?/?"
    return rest if output.in_reasoning else f"({lark.text(output.reasoning.opener)} {rest})?"


def _free_text(output: OutputFormat, calls: ToolFormat) -> str:
    """Any text but one whose start would be parsed as something else."""
    starts = filter(None, (calls.bare_start, output.reasoning and output.reasoning.opener))
    return " & ".join([ANY_TEXT, *(rf"~(/[ \t\r\n]*/ {quoted(s)} {ANY_TEXT})" for s in starts)])


def _schemas(chat: Chat, calls: ToolFormat, tools: Tools, validator: Validator) -> Tools:
    """A forced call of a tool that is not strict fits its schema too, if that can be compiled."""
    schemas: dict[str, Mapping[str, Any]] = dict.fromkeys(tools, _ANY_ARGUMENTS)
    for index, tool in enumerate(chat.tools):
        if tool.name not in tools or not (tool.strict or chat.tool_choice == TOOL_CHOICE_REQUIRED):
            continue
        schema = _ANY_ARGUMENTS | dict(tools[tool.name])
        try:
            _check(calls, tool.name, schema, validator)
            schemas[tool.name] = schema
        except GrammarError as error:
            if tool.strict or isinstance(error, GrammarTooBig):
                raise GrammarError(f"the schema of tools[{index}], {tool.name}, {error}") from None
    return schemas


def _check(calls: ToolFormat, name: str, schema: Mapping[str, Any], validator: Validator) -> None:
    if schema["type"] != "object":
        raise GrammarError('must have the type "object"')
    # As JSON first, so that a format may rely on the schema's being well formed.
    as_json, as_call = Lark({}), Lark({})
    validator.check(as_json.source(as_json.json(schema)))
    validator.check(as_call.source(calls.grammar(as_call, {name: schema}, single=True)))
