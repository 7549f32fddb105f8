"""How models write tool calls and reasoning. These names are for a package that adds a format."""

from baton.text.formats.base import Call, Calls, ReasoningFormat, ToolFormat, Tools
from baton.text.formats.reader import Malformed, Reader
from baton.text.grammars import Lark

__all__ = ["Call", "Calls", "Lark", "Malformed", "Reader", "ReasoningFormat", "ToolFormat", "Tools"]
