"""What an answer is parsed into."""

from typing import NamedTuple, Protocol, TypeAlias

from baton.v1.scheduler_pb2 import ToolCall


class Reasoning(NamedTuple):
    text: str


#: Text, reasoning or a whole call.
Part: TypeAlias = str | Reasoning | ToolCall


class OutputParser(Protocol):
    """Parses one answer. Its parts, joined, are the same wherever the text is cut."""

    def push(self, text: str) -> list[Part]:
        """The parts that this text completes, in the order written."""

    def flush(self) -> list[Part]:
        """What was held back, now that the answer has ended. A cut-off call is text."""
