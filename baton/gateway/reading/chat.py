"""Reads a conversation: its messages, its tools, and what the template is told."""

from typing import Any

from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError, invalid
from baton.gateway.http.fields import Json, is_list_of
from baton.gateway.reading import custom_tools
from baton.gateway.reading.tools import read_tools
from baton.text import Message, prompts
from baton.text.prompts import InvalidField
from baton.v1.scheduler_pb2 import Chat

#: By a part's type, the field with its text.
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
THINKING_PART = "thinking"

_NOT_UNICODE = (
    "messages must be a list in which each item is role (valid Unicode text) and content "
    "(valid Unicode text), and tools must be valid Unicode text too"
)
# Open models' templates know these roles by one name each.
_ROLES = {"developer": "system", "function": "tool"}


def read_chat(body: Json, extended: bool, has_grammars: bool) -> Chat:
    """Unless it is `extended`, only its messages matter. Raises ApiError and InvalidField."""
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and is_list_of(dict, messages)):
        raise invalid("messages", "must be a list of at least one object with a role and content")
    prompts.check_count("messages", len(messages), prompts.MAX_MESSAGES, "entries")
    read: list[Any] = _messages(messages)
    rest: dict[str, Any] = {}
    if extended:
        rest = read_tools(body, has_grammars) | _for_the_template(body, messages[-1])
    try:
        chat = Chat(messages=read, **rest)
    except ValueError:  # JSON can spell half a character
        raise InvalidField(_NOT_UNICODE) from None
    for role in dict.fromkeys(message["role"] for message in read):
        prompts.check_name("messages.role", role)
    if extended:
        prompts.check_chat(chat)
    return chat


def as_plain(chat: Chat) -> tuple[Message, ...]:
    """For a scheduler that takes no Chat."""
    return tuple(Message(message.role, message.content) for message in chat.messages)


def _messages(messages: list[Json]) -> list[dict[str, Any]]:
    read, legacy_id = [], ""
    for index, given in enumerate(messages):
        try:
            message = _message(given)
            if given.get("function_call"):
                # These have no ids. Mistral's template wants nine letters and digits.
                legacy_id = f"call{index:05d}"
                call = _function_call(fields.mapping(given, "function_call"))
                message["tool_calls"] = [call | {"id": legacy_id}]
            elif given["role"] == "function":
                message["tool_call_id"] = legacy_id
        except ApiError as error:
            raise fields.inside(f"messages[{index}]", error) from None
        read.append(message)
    return read


def _message(given: Json) -> dict[str, Any]:
    role, content = given.get("role"), given.get("content")
    if not (role and isinstance(role, str)):
        raise invalid("role", "must be a string, such as 'system', 'user' or 'assistant'")
    message: dict[str, Any] = {"role": _ROLES.get(role, role), "content": content}
    if isinstance(content, str) and len(given) == 2:
        return message
    reasoning = fields.text(given, "reasoning_content") or fields.text(given, "reasoning")
    if isinstance(content, list):
        message["content"] = "\n".join(_text(part) for part in content if not _is_thinking(part))
        reasoning = reasoning or "\n".join(p[THINKING_PART] for p in content if _is_thinking(p))
    elif content is None and (role == "assistant" or "content" in given):
        message["content"] = fields.text(given, "refusal")
    elif not isinstance(content, str):
        raise invalid("content", "must be a string or a list of text parts")
    return message | {
        "reasoning": reasoning,
        "name": fields.text(given, "name"),
        "tool_call_id": fields.text(given, "tool_call_id"),
        "tool_calls": [_call(*each) for each in enumerate(fields.objects(given, "tool_calls"))],
    }


def _is_thinking(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") == THINKING_PART and isinstance(part.get(THINKING_PART), str)


def _text(part: object) -> str:
    if isinstance(part, dict) and isinstance(kind := part.get("type"), str):
        part = part.get(TEXT_PARTS.get(kind))
    if isinstance(part, str):
        return part
    raise invalid("content", "must be a string or a list of text parts")


def _call(index: int, call: Json) -> dict[str, str]:
    try:
        if call.get("type") == "custom":
            custom = fields.mapping(call, "custom")
            arguments = custom_tools.to_arguments(fields.text(custom, "input"))
            function: Json = {"name": custom.get("name"), "arguments": arguments}
        else:
            function = fields.mapping(call, "function")
        return _function_call(function) | {"id": fields.text(call, "id")}
    except ApiError as error:
        raise fields.inside(f"tool_calls[{index}]", error) from None


def _function_call(function: Json) -> dict[str, str]:
    name, arguments = function.get("name"), function.get("arguments") or "{}"
    if not (name and isinstance(name, str)):
        raise invalid("function.name", "must be a string that is not empty")
    if isinstance(arguments, dict):  # as llama.cpp takes them
        arguments = fields.json_text(arguments, "function.arguments")
    if not isinstance(arguments, str):
        raise invalid("function.arguments", "must be a JSON object, as a string")
    return {"name": name, "arguments_json": arguments}


def _for_the_template(body: Json, last: Json) -> dict[str, Any]:
    variables = fields.mapping(body, "chat_template_kwargs")
    effort = fields.text(body, "reasoning_effort")
    continues = fields.flag(body, "continue_final_message") or fields.flag(last, "prefix")
    if continues and fields.flag(body, "add_generation_prompt"):
        raise invalid("continue_final_message", "cannot go with an add_generation_prompt of true")
    return {
        "template_kwargs_json": (variables and fields.json_text(variables, "chat_template_kwargs"))
        or "",
        "reasoning_effort": effort,
        "continue_last": continues,
    }
