"""Finds a model's formats, by name or from its chat template."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any, Generic, NamedTuple, TypeVar

from baton.text.formats.base import ReasoningFormat, ToolFormat
from baton.text.formats.json_calls import DeepSeek, Hermes, Llama3, Mistral
from baton.text.formats.output import OutputFormat
from baton.text.formats.qwen3_coder import Qwen3Coder
from baton.v1.scheduler_pb2 import ToolCall

log = logging.getLogger(__name__)

T = TypeVar("T")


class UnknownFormat(ValueError):
    """The message names the flag, and the formats that there are."""


class Registry(NamedTuple, Generic[T]):
    flag: str
    group: str  # of entry points
    built_in: Mapping[str, T]

    def named(self, name: str) -> T | None:
        """Raises UnknownFormat."""
        if name == "none" or name in self.built_in:
            return self.built_in.get(name)
        installed = _installed(self.group)
        if name not in installed.names:
            known = ", ".join([*self.built_in, *sorted(installed.names), "none"])
            raise UnknownFormat(f"{self.flag} must be one of {known}, not {name!r}")
        try:
            loaded: Any = installed[name].load()
        except Exception as error:
            raise UnknownFormat(f"{self.flag} {name} could not be loaded: {error!r}") from error
        return loaded  # type: ignore[no-any-return]

    def all(self) -> Iterator[T]:
        yield from self.built_in.values()
        for name in sorted(_installed(self.group).names):
            try:
                yield from filter(None, [self.named(name)])
            except UnknownFormat as error:
                log.warning("%s", error)


TOOL_FORMATS = Registry[type[ToolFormat]](
    "--tool-format",
    "baton.tool_formats",
    {
        "hermes": Hermes,
        "qwen3-coder": Qwen3Coder,
        "llama3": Llama3,
        "mistral": Mistral,
        "deepseek": DeepSeek,
    },
)
REASONING_FORMATS = Registry[ReasoningFormat](
    "--reasoning-format",
    "baton.reasoning_formats",
    {
        "think": ReasoningFormat("<think>", "</think>"),
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    },
)


def tool_format(name: str, examples: Sequence[str], call: ToolCall) -> ToolFormat | None:
    """With no name, the first that reads `call` back from one of the template's own examples."""
    if name:
        named = TOOL_FORMATS.named(name)
        return named(examples[0] if examples else "") if named else None
    candidates = (each(text) for each in TOOL_FORMATS.all() for text in examples)
    return next((each for each in candidates if _reads(each, call)), None) if examples else None


def reasoning_format(name: str, template: str) -> ReasoningFormat | None:
    if name:
        return REASONING_FORMATS.named(name)
    if not template:
        return None
    found = (each for each in REASONING_FORMATS.all() if any(map(template.__contains__, each)))
    return next(found, None)


def _reads(calls: ToolFormat, call: ToolCall) -> bool:
    parser = OutputFormat(calls=calls, tools={call.name: {}}).parser("")
    return any(
        (part.name, part.arguments_json) == (call.name, call.arguments_json)
        for part in (*parser.push(calls.example), *parser.flush())
        if isinstance(part, ToolCall)
    )


@cache
def _installed(group: str) -> EntryPoints:
    return entry_points(group=group)
