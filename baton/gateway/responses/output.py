"""Builds a response's output items from an answer's parts, with the events that tell of each."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from baton.client import Logprobs
from baton.gateway.reading.custom_tools import to_input
from baton.gateway.responses import reasoning
from baton.gateway.responses.logprobs import TokenCursor
from baton.gateway.responses.tools import ToolName
from baton.text.parts import Part, Reasoning
from baton.v1.scheduler_pb2 import ToolCall

Item = dict[str, Any]
Emit = Callable[[str, dict[str, Any]], None]  # an event's type, less "response.", and its fields


class _Kind(NamedTuple):
    """An item that is streamed as text, and the names that it has in events."""

    id_prefix: str
    blank: Item
    field: str  # the item's list of parts
    part_type: str
    part_event: str
    text_event: str


_BLANK_MESSAGE = {"type": "message", "role": "assistant", "content": []}
_BLANK_REASONING = {"type": "reasoning", "summary": [], "content": []}
_MESSAGE = _Kind("msg", _BLANK_MESSAGE, "content", "output_text", "content_part", "output_text")
_THOUGHT = _Kind(
    "rs", _BLANK_REASONING, "content", "reasoning_text", "content_part", "reasoning_text"
)
_SUMMARY = _Kind(
    *("rs", _BLANK_REASONING, "summary", "summary_text"),
    *("reasoning_summary_part", "reasoning_summary_text"),
)


class _OpenItem(NamedTuple):
    kind: _Kind
    place: dict[str, Any]  # the fields by which an event names its part
    texts: list[str]
    logprobs: list[dict[str, Any]]


class Output:
    def __init__(self, tools: Mapping[str, ToolName], as_summary: bool, emit: Emit) -> None:
        """With `as_summary`, reasoning is given where a caller who asked for a summary looks."""
        self.items: list[Item] = []  # those that are done
        self._tools = tools
        self._thought = _SUMMARY if as_summary else _THOUGHT
        self._emit = emit
        self._open: _OpenItem | None = None
        self._tokens = TokenCursor()

    def add(self, parts: Sequence[Part], logprobs: Sequence[Logprobs]) -> None:
        self._tokens.extend(logprobs)
        for part in parts:
            if isinstance(part, str):
                self._add_text(_MESSAGE, part)
            elif isinstance(part, Reasoning):
                self._add_text(self._thought, part.text)
            else:
                self._add_call(part)
        if parts and isinstance(parts[-1], ToolCall):
            self._tokens.skip_all()

    def finish(self, status: str) -> None:
        """A completed response has a message or a call, even if the model wrote neither."""
        answered = self._open.kind is _MESSAGE if self._open else bool(self.items)
        if status == "completed" and not answered:
            self._begin(_MESSAGE)
        self._close(status)

    def _add_text(self, kind: _Kind, text: str) -> None:
        if not (item := self._open) or item.kind is not kind:
            item = self._begin(kind)
            self._tokens.seek(text)
        logprobs = self._tokens.take(text)
        item.texts.append(text)
        item.logprobs.extend(logprobs)
        more = {"logprobs": logprobs} if kind is _MESSAGE else {}
        self._emit(f"{kind.text_event}.delta", {**item.place, "delta": text, **more})

    def _begin(self, kind: _Kind) -> _OpenItem:
        self._close("completed")
        place = self._announce(kind.id_prefix, kind.blank) | {f"{kind.field}_index": 0}
        self._emit(f"{kind.part_event}.added", {**place, "part": _part(kind, "", [])})
        self._open = _OpenItem(kind, place, [], [])
        return self._open

    def _close(self, status: str) -> None:
        if self._open is None:
            return
        (kind, place, texts, logprobs), self._open = self._open, None
        text = "".join(texts)
        part = _part(kind, text, logprobs)
        more = {"logprobs": logprobs} if kind is _MESSAGE else {}
        self._emit(f"{kind.text_event}.done", {**place, "text": text, **more})
        self._emit(f"{kind.part_event}.done", {**place, "part": part})
        item = kind.blank | {kind.field: [part]}
        if kind is not _MESSAGE:
            item["encrypted_content"] = reasoning.encode(text)
        self._conclude(place, item, status)

    def _add_call(self, call: ToolCall) -> None:
        self._close("completed")
        tool, value = self._tools.get(call.name) or ToolName(call.name), call.arguments_json
        prefix, kind, field = "fc", "function_call", "arguments"
        if tool.is_custom:
            prefix, kind, field, value = "ctc", "custom_tool_call", "input", to_input(value)
        item = {"type": kind, "call_id": call.id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        place = self._announce(prefix, item | {field: ""})
        self._emit(f"{kind}_{field}.delta", {**place, "delta": value})
        self._emit(f"{kind}_{field}.done", {**place, field: value})
        self._conclude(place, item | {field: value}, "completed")

    def _announce(self, id_prefix: str, blank: Item) -> dict[str, Any]:
        item_id, index = f"{id_prefix}_{secrets.token_hex(12)}", len(self.items)
        item = {"id": item_id, **blank, "status": "in_progress"}
        self._emit("output_item.added", {"output_index": index, "item": item})
        return {"item_id": item_id, "output_index": index}

    def _conclude(self, place: dict[str, Any], item: Item, status: str) -> None:
        item = {"id": place["item_id"], **item, "status": status}
        self._emit("output_item.done", {"output_index": len(self.items), "item": item})
        self.items.append(item)


def _part(kind: _Kind, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    part = {"type": kind.part_type, "text": text}
    return {**part, "annotations": [], "logprobs": logprobs} if kind is _MESSAGE else part
