"""Translates `system` and `messages` into the messages of Chat Completions."""

import json
from dataclasses import dataclass, field
from typing import Any

from baton.gateway.anthropic import signatures
from baton.gateway.anthropic.content import (
    ContentPart,
    as_content,
    read_parts,
    read_texts,
    text_part,
)
from baton.gateway.anthropic.objects import Object
from baton.gateway.anthropic.tools import Tools
from baton.gateway.http.errors import invalid, shortened

# Claude Code begins its system prompt with this line, which is meant for Anthropic's billing. It
# differs between conversations, which would then share no cached prefix.
_BILLING_LINE = "x-anthropic-billing-header:"
_TEXT_ONLY = "this model's workers read only text; for images and PDFs, use `baton engine`"
_ASSISTANT_BLOCKS = "text, thinking, redacted_thinking and tool_use"


@dataclass
class _Turn:
    role: str
    parts: list[ContentPart] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str = ""

    def is_empty(self) -> bool:
        return not (self.parts or self.reasoning or self.calls)

    def message(self) -> dict[str, Any]:
        optional = {
            "reasoning_content": "".join(self.reasoning),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": as_content(self.parts)} | given


def read_messages(request: Object, tools: Tools, takes_media: bool) -> list[dict[str, Any]]:
    """It also tells `tools` which of them the conversation loads and withdraws."""
    messages = list(request.children("messages"))
    roles = [message.one_of("role", ("user", "assistant", "system")) for message in messages]
    if "user" not in roles:
        raise invalid("messages", "must have at least one message from the user")
    last_user = len(roles) - 1 - roles[::-1].index("user")
    conversation = _Conversation(tools, takes_media)
    conversation.add_instructions(read_texts(request.blocks("system")))
    for index, (message, role) in enumerate(zip(messages, roles, strict=True)):
        if role == "system":
            conversation.add_system(message, is_past=index < last_user)
        elif not message.has("content"):
            raise invalid(message.path_of("content"), "is required")
        elif role == "user":
            conversation.add_user(message)
        else:
            conversation.add_assistant(message)
    return conversation.finish()


class _Conversation:
    def __init__(self, tools: Tools, takes_media: bool) -> None:
        self._tools = tools
        self._takes_media = takes_media
        self._turns = [_Turn("system")]
        self._results: list[_Turn] = []  # of the last calls, which templates want right after them
        self._unanswered: dict[str, str] = {}  # by a call's id, the path of its block

    def add_instructions(self, texts: list[str]) -> None:
        """Many templates refuse a system message after the first, or move it to the start.

        So later instructions join the message before them, and the prefix stays as it was.
        """
        for text in filter(None, map(_without_billing_line, texts)):
            if len(self._turns) == 1:
                self._turns[0].parts.append(text_part(text))
                continue
            after_result = self._results and self._turns[-1].role == "assistant"
            turn = self._results[-1] if after_result else self._last("user")
            turn.parts.append(text_part(f"<system-reminder>\n{text}\n</system-reminder>"))

    def add_system(self, message: Object, is_past: bool) -> None:
        texts = []
        for block in message.blocks("content"):
            match block.one_of("type", ("text", "tool_addition", "tool_removal")):
                case "text":
                    texts.append(block.text("text"))
                case "tool_addition":
                    self._tools.add(block.child("tool"))
                case "tool_removal":
                    self._tools.remove(block.child("tool"))
        clear_at = message.one_of("clear_at", ("never", "next_user_message"), "never")
        if clear_at == "never" or not is_past:
            self.add_instructions(texts)

    def add_user(self, message: Object) -> None:
        for block in message.blocks("content") or [Object({"type": "text", "text": ""})]:
            if block.text("type") == "tool_result":
                self._add_result(block)
            else:
                self._last("user").parts += self._parts(block)

    def add_assistant(self, message: Object) -> None:
        if self._results or self._turns[-1].role != "assistant":
            self._end_user_turn()
        turn, texts = self._last("assistant"), []
        for block in message.blocks("content"):
            match block.text("type"):
                case "text":
                    texts.append(block.text("text"))
                case "thinking":
                    carried = signatures.carried_by(block.text("signature", ""))
                    turn.reasoning += filter(None, [block.text("thinking") or carried])
                case "redacted_thinking":
                    pass  # only Anthropic can read it
                case "tool_use":
                    turn.calls.append(self._call(block))
                case _:
                    raise block.unsupported("type", f"an assistant's are {_ASSISTANT_BLOCKS}")
        if text := "".join(texts):
            turn.parts.append(text_part(text))

    def finish(self) -> list[dict[str, Any]]:
        self._end_user_turn()
        if self._turns[-1].role == "assistant" and self._turns[-1].is_empty():
            self._turns.pop()
        turns = self._turns[1:] if self._turns[0].is_empty() else self._turns
        return [turn.message() for turn in turns]

    def _last(self, role: str) -> _Turn:
        """Messages of one role in a row are one turn."""
        if self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]

    def _call(self, block: Object) -> dict[str, Any]:
        if (call_id := block.text("id")) in self._unanswered or not call_id:
            raise invalid(block.path_of("id"), "must not be empty, or that of another call")
        self._unanswered[call_id] = block.path
        arguments = json.dumps(block.child("input").fields, ensure_ascii=False)
        function = {"name": block.text("name"), "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _add_result(self, block: Object) -> None:
        if self._unanswered.pop(call_id := block.text("tool_use_id"), None) is None:
            problem = "has no unanswered tool_use block in the assistant's turn before it"
            raise invalid(block.path_of("tool_use_id"), f"{shortened(call_id)!r} {problem}")
        parts = [part for each in block.blocks("content") for part in self._result_parts(each)]
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        status = block.one_of("status", ("completed", "failed"), "completed")
        if block.flag("is_error") or status == "failed":
            text = f"Error: {text}"  # templates have no other place for it
        self._results.append(_Turn("tool", [text_part(text)], call_id=call_id))
        # A tool's message holds only text, so the user shows its images.
        if media := [part for part in parts if part["type"] != "text"]:
            self._last("user").parts += media

    def _result_parts(self, block: Object) -> list[ContentPart]:
        if block.text("type") == "tool_reference":
            return [text_part(f"The tool {self._tools.load(block, 'tool_name')} is now loaded.")]
        return self._parts(block)

    def _parts(self, block: Object) -> list[ContentPart]:
        parts = read_parts(block)
        if not self._takes_media and any(part["type"] != "text" for part in parts):
            raise block.unsupported("type", _TEXT_ONLY)
        return parts

    def _end_user_turn(self) -> None:
        if self._unanswered:
            path = next(iter(self._unanswered.values()))
            raise invalid(path, "is a tool_use block with no tool_result in the next message")
        at = len(self._turns) - (self._turns[-1].role == "user")
        self._turns[at:at], self._results = self._results, []


def _without_billing_line(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text
