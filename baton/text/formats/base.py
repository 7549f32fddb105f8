"""What a format of tool calls or of reasoning has to say about itself."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from baton.text.formats.reader import Malformed, Reader
from baton.text.grammars import Lark


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


#: The JSON Schema of each tool's arguments, by the tool's name.
Tools: TypeAlias = Mapping[str, Mapping[str, Any]]
#: What `ToolFormat.read` yields: calls, and the None with which a Reader waits for text.
Calls: TypeAlias = Iterator[Call | None]


class ReasoningFormat(NamedTuple):
    """The markers around the reasoning with which an answer may start."""

    opener: str
    closer: str


class ToolFormat(ABC):
    #: The marker that ends the text and starts the calls.
    opener: str
    #: The other markers that a tokenizer may have as special tokens.
    markers: tuple[str, ...] = ()
    #: An answer that starts with this is read as calls too, though it has no opener.
    bare_start: str = ""

    def __init__(self, example: str = "") -> None:
        """`example` is an answer with a call, as the model's template writes it, if it does."""
        self.example = example

    @abstractmethod
    def read(self, reader: Reader, tools: Tools) -> Calls:
        """Reads what follows the opener, and yields each call once it is whole.

        Raises Malformed, upon which all that was read since the last call is text.
        """

    @abstractmethod
    def grammar(self, lark: Lark, tools: Tools, single: bool) -> str:
        """An expression for all that follows the opener: one call if `single`, else one or more."""


def call_of(value: Mapping[str, Any]) -> Call:
    """Of an object with the name and the arguments, in any of the ways that models write it."""
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise Malformed from None
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise Malformed
    return Call(name, arguments)


def call_object(lark: Lark, tools: Tools) -> str:
    """An expression for such an object, all but its closing brace."""
    starts = (f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ' for name in tools)
    pairs = zip(starts, tools.values(), strict=True)
    return lark.either(f"{lark.text(start)} {lark.json(schema)}" for start, schema in pairs)


def repeated(call: str, separator: str, single: bool) -> str:
    return call if single else f"{call} ({separator} {call})*"
