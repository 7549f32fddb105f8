"""Sorts the answer to a chat into text, reasoning and tool calls, for a client with no parser."""

from typing import NamedTuple

from baton.text.formats.output import OutputFormat
from baton.text.parts import Part, Reasoning
from baton.v1.scheduler_pb2 import ToolCall


class Parts(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]


class AnswerParser:
    def __init__(self, output: OutputFormat, request_id: str) -> None:
        self.output = output
        self._parser = output.parser(request_id)
        self._unsent: list[Part] = []

    def put_back(self, parts: Parts) -> None:
        """They go before whatever is taken next."""
        self._unsent = [Reasoning(parts.reasoning), parts.text, *parts.tool_calls]

    def take(self, text: str, last: bool) -> Parts:
        parts, self._unsent = self._unsent + self._parser.push(text), []
        if last:
            parts += self._parser.flush()
        return Parts(
            "".join([part for part in parts if isinstance(part, str)]),
            "".join([part.text for part in parts if isinstance(part, Reasoning)]),
            [part for part in parts if isinstance(part, ToolCall)],
        )
