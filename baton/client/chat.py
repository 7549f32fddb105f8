"""Turns a chat and a grammar, given as in OpenAI's API, into the fields of their messages."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from baton.client.results import invalid
from baton.v1 import scheduler_pb2

Json = Mapping[str, Any]

CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("template_kwargs", "reasoning_effort", "continue_last"),
)
GRAMMAR_OPTIONS = ("json_schema", "regex", "choices", "grammar")

_TOOL_CHOICES = {
    "auto": scheduler_pb2.TOOL_CHOICE_UNSPECIFIED,
    "none": scheduler_pb2.TOOL_CHOICE_NONE,
    "required": scheduler_pb2.TOOL_CHOICE_REQUIRED,
}
_PLAIN_FIELDS = frozenset({"role", "content"})
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


def has_only_text(messages: object) -> bool:
    """Such a chat goes as `messages`, which every release takes."""
    return not isinstance(messages, list | tuple) or all(
        not isinstance(message, Mapping) or message.keys() <= _PLAIN_FIELDS for message in messages
    )


def chat_fields(messages: Sequence[Json], options: Json) -> dict[str, Any]:
    fields = {
        "messages": _each(_message, messages, "messages", "a role, and content or tool_calls"),
        "tools": _each(_tool, options.get("tools", ()), "tools", "a function's name"),
        "single_call": options.get("parallel_tool_calls") is False,
        "reasoning_effort": options.get("reasoning_effort"),
        "continue_last": options.get("continue_last"),
        **_tool_choice(options.get("tool_choice", "auto")),
    }
    if variables := options.get("template_kwargs"):
        fields["template_kwargs_json"] = _checked_json("template_kwargs", variables)
    return fields


def grammar_fields(options: Json) -> Any:
    if len(options) > 1:
        raise invalid(f"give only one of {' and '.join(options)}")
    ((name, value),) = options.items()
    if name == "json_schema":
        return {name: _checked_json(name, value)}
    if name == "choices":
        if isinstance(value, str):
            raise invalid("choices must be a list of texts")
        return {name: {"texts": value}}
    return value if name == "grammar" else {name: value}


def _each(
    convert: Callable[[Json], Any], entries: Sequence[Json], field: str, needs: str
) -> list[Any]:
    converted: list[Any] = []
    try:
        converted.extend(map(convert, entries))
    except _MALFORMED:
        form = f"a dict as in OpenAI's chat API, with {needs}"
        raise invalid(f"{field}[{len(converted)}] must be {form}") from None
    return converted


def _message(message: Json) -> scheduler_pb2.ChatMessage:
    fields = {name: value for name, value in message.items() if value is not None}
    if "reasoning_content" in fields:
        fields["reasoning"] = fields.pop("reasoning_content")
    fields["tool_calls"] = [*map(_call, fields.get("tool_calls", ()))]
    return scheduler_pb2.ChatMessage(**fields)


def _call(call: Json) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = _as_json(function.get("arguments", {}))
    return {"id": call.get("id"), "name": function["name"], "arguments_json": arguments}


def _tool(tool: Json) -> scheduler_pb2.Tool:
    function = tool.get("function", tool)
    schema = function.get("parameters")
    return scheduler_pb2.Tool(
        name=function["name"],
        description=function.get("description"),
        parameters_json="" if schema is None else _as_json(schema),
        strict=function.get("strict"),
    )


def _tool_choice(choice: Any) -> dict[str, Any]:
    try:
        if isinstance(choice, str):
            return {"tool_choice": _TOOL_CHOICES[choice]}
        allowed = choice.get("allowed_tools", {"mode": "required", "tools": [choice]})
        names = [each.get("function", each)["name"] for each in allowed["tools"]]
        return {"tool_choice": _TOOL_CHOICES[allowed["mode"]], "allowed_tools": names}
    except _MALFORMED:
        forms = "'auto', 'none', 'required', or a dict that names tools as in OpenAI's chat API"
        raise invalid(f"tool_choice must be {forms}") from None


def _as_json(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _checked_json(field: str, value: object) -> str:
    try:
        return _as_json(value)
    except _MALFORMED as error:
        raise invalid(f"{field} cannot be written as JSON: {error}") from None
