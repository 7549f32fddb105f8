"""How one model is shown a chat, and how its answer is to be read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from baton.text.chat import ChatTemplate
from baton.text.conversation import PROBE_CALL, ChatRenderer, tool_definitions
from baton.text.formats import ReasoningFormat, registry
from baton.text.formats.output import OutputFormat
from baton.v1 import worker_pb2
from baton.v1.scheduler_pb2 import TOOL_CHOICE_NONE, Chat

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_TAIL_CHARS = 256


class ToolsRefused(ValueError):
    """The model cannot be given tools."""


class Rendered(NamedTuple):
    text: str
    output: OutputFormat | None  # None: all of the answer is text


class ChatFormat:
    def __init__(self, message: worker_pb2.Tokenizer) -> None:
        """Slow. Raises UnknownFormat."""
        source, for_tools = (
            each.removeprefix("\ufeff") for each in (message.chat_template, message.tool_template)
        )
        self.template = ChatTemplate(source, message.special_tokens)
        self._plain = self._with_tools = ChatRenderer(self.template)
        if for_tools:
            self._with_tools = ChatRenderer(ChatTemplate(for_tools, message.special_tokens))
        examples = self._with_tools.call_examples
        self.calls = registry.tool_format(message.tool_format, examples, PROBE_CALL)
        self._reasoning = registry.reasoning_format(message.reasoning_format, source + for_tools)
        # Whoever names the format of a template that shows only calls has the tools described.
        described = bool(message.tool_format and examples)
        shown = "tools" in (for_tools or source) and self._with_tools.shows_tools
        self._has_place = described or shown
        self.takes_tools = self._has_place and self.calls is not None

    def render(self, chat: Chat) -> Rendered:
        """Raises ChatError and ToolsRefused."""
        may_call = bool(chat.tools) and chat.tool_choice != TOOL_CHOICE_NONE
        if may_call and not self.takes_tools:
            raise ToolsRefused(self._why_no_tools())
        tools = tool_definitions(chat.tools) if chat.tools and self._has_place else None
        has_calls = self._with_tools is not self._plain and any(m.tool_calls for m in chat.messages)
        text = (self._with_tools if tools or has_calls else self._plain).render(chat, tools)
        reasoning, in_reasoning = self._reasoning_after(chat, text)
        if not (may_call and tools):
            if reasoning is None:
                return Rendered(text, None)
            return Rendered(text, OutputFormat(reasoning=reasoning, in_reasoning=in_reasoning))
        output = OutputFormat(
            reasoning=reasoning,
            in_reasoning=in_reasoning,
            calls=self.calls,
            tools=_allowed(tools, set(chat.allowed_tools)),
            only_these=bool(chat.allowed_tools),
            single_call=chat.single_call,
        )
        return Rendered(text, output)

    def _reasoning_after(self, chat: Chat, prompt: str) -> tuple[ReasoningFormat | None, bool]:
        """The reasoning that the answer may start with, and whether the prompt has opened it."""
        if (markers := self._reasoning) is None:
            return None, False
        tail = prompt[-_TAIL_CHARS:].rstrip()
        begun = chat.messages[-1].content if chat.continue_last else ""
        if tail.endswith(markers.opener) or begun.rfind(markers.opener) > begun.rfind(
            markers.closer
        ):
            return markers, True
        return None if begun or tail.endswith(markers.closer) else markers, False

    def _why_no_tools(self) -> str:
        if not self._has_place:
            return (
                "the model's chat template has no place for them; leave them out, or start its "
                "workers with a --chat-template that has"
            )
        return "the format of the model's calls is not known; start its workers with --tool-format"


def _allowed(tools: list[dict[str, Any]], names: set[str]) -> dict[str, Mapping[str, Any]]:
    functions = (tool["function"] for tool in tools)
    return {
        function["name"]: function.get("parameters") or _NO_ARGUMENTS
        for function in functions
        if not names or function["name"] in names
    }
