"""Translates `instructions` and the items of `input` into a chat's messages."""

from collections.abc import Iterable
from typing import Any

from baton.gateway.http.errors import invalid
from baton.gateway.http.fields import Json
from baton.gateway.reading.custom_tools import to_arguments
from baton.gateway.responses import reasoning
from baton.gateway.responses.content import Content, read_content
from baton.gateway.responses.shapes import SEND_OR_CHAIN, Node
from baton.gateway.responses.tools import Toolbox, flat_name
from baton.text.prompts import MAX_MESSAGES

Message = dict[str, Any]

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}


def read_messages(
    body: Node, earlier: Iterable[Json], toolbox: Toolbox, takes_media: bool
) -> list[Message]:
    """`earlier` are the items of stored turns. Tools that an item brings are added to `toolbox`."""
    chat = _ChatBuilder(toolbox, takes_media)
    if instructions := body.optional_text("instructions"):
        chat.add_turn("system", instructions)
    for index, fields in enumerate(earlier):
        chat.add_item(Node(fields, f"previous_response_id[{index}]"))
    given = body.get("input")
    if isinstance(given, str):
        chat.add_turn("user", given)
    elif isinstance(given, list):
        if len(given) > MAX_MESSAGES:
            raise invalid("input", f"has {len(given):,} items; the limit is {MAX_MESSAGES:,}")
        for item in body.children("input"):
            chat.add_item(item)
    elif given is not None:
        raise invalid("input", "must be a string or a list of items")
    if not chat.messages:
        raise invalid("input", "must be a string, or a list with at least one message")
    return [_finished(message) for message in chat.messages]


class _ChatBuilder:
    """The assistant's reasoning, text and calls are items of their own, but one message of a chat.

    Until the end, a message's texts are lists, so that joining many takes linear time.
    """

    def __init__(self, toolbox: Toolbox, takes_media: bool) -> None:
        self.messages: list[Message] = []
        self._toolbox = toolbox
        self._takes_media = takes_media
        self._call_ids: set[str] = set()

    def add_item(self, item: Node) -> None:
        is_reference = item.get("role") is None and item.get("id") is not None
        match item.optional_text("type") or ("item_reference" if is_reference else "message"):
            case "message":
                role = _ROLES[item.one_of("role", _ROLES)]
                self.add_turn(role, read_content(item, "content", self._takes_media))
            case "reasoning":
                self._add_reasoning(reasoning.read(item))
            case "function_call":
                self._add_call(item, item.text("arguments"))
            case "custom_tool_call":
                self._add_call(item, to_arguments(item.text("input")))
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item)
            case "additional_tools":
                self._toolbox.add_all(item)
            case "item_reference":
                raise item.unsupported("id", f"it is an item_reference; {SEND_OR_CHAIN}")
            case _:
                raise item.unsupported_type(
                    "Baton takes messages, reasoning, and the calls and outputs of function and "
                    "custom tools"
                )

    def add_turn(self, role: str, content: Content) -> None:
        if not isinstance(content, str):
            self.messages.append({"role": role, "content": content})
        elif role == "assistant":
            self._assistant()["texts"].append(content)
        elif role == "system" and len(self.messages) == 1 and (first := self._last("system")):
            first["texts"].append(content)  # many templates take one, and only at the start
        else:
            self.messages.append({"role": role, "texts": [content]})

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().setdefault("thoughts", []).append(text)

    def _add_call(self, item: Node, arguments: str) -> None:
        name = flat_name(item.optional_text("namespace"), item.text("name"))
        function = {"name": name, "arguments": arguments}
        call = {"id": item.text("call_id"), "type": "function", "function": function}
        self._call_ids.add(item.text("call_id"))
        self._assistant(is_call=True).setdefault("tool_calls", []).append(call)

    def _add_result(self, item: Node) -> None:
        if (call_id := item.text("call_id")) not in self._call_ids:
            raise invalid(
                item.path_of("call_id"), f"is not that of an earlier call: {SEND_OR_CHAIN}"
            )
        content = read_content(item, "output", self._takes_media)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _assistant(self, is_call: bool = False) -> Message:
        """Text ends a turn, unless it has calls: nothing may part those from their results."""
        last = self._last("assistant")
        if last and (is_call or not last["texts"] or "tool_calls" in last):
            return last
        self.messages.append({"role": "assistant", "texts": []})
        return self.messages[-1]

    def _last(self, role: str) -> Message | None:
        last = self.messages[-1] if self.messages else {}
        return last if last.get("role") == role and "texts" in last else None


def _finished(message: Message) -> Message:
    for parts, field in (("texts", "content"), ("thoughts", "reasoning_content")):
        if parts in message:
            message[field] = "\n\n".join(message.pop(parts))
    return message
