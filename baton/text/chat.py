"""Chat templates, rendered as Hugging Face defines them. A template is untrusted code."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_RENDER_CPU_S = 10.0
MAX_RENDERED_CHARS = 64 * 2**20

_MAX_TRIAL_CPU_S = 0.5
_MAX_POWER_BITS = 4096
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0", "length"})
_PROBE = "probe7f3a"
_CONTINUE_HERE = "continue7f3a "
_DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": True}
_DEADLINE = "render deadline"  # not an identifier, so a template cannot set it


class ChatError(ValueError):
    """A conversation cannot be rendered. The message may quote it, so keep it out of logs."""


class Message(NamedTuple):
    role: str
    content: str


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._source = source
        self._variables = dict(variables)
        #: Those that a caller may not set.
        self.own_variables = frozenset(
            {*variables, "messages", *_DEFAULTS, _DEADLINE} - {"documents"}
        )

    @cached_property
    def _template(self) -> Template:
        # Compiled on first use, so that a model with a broken template still serves plain prompts.
        return _Sandbox().from_string(self._source)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal templates read content only as a list of parts, and drop a string."""
        if "text" not in self._source:
            return False
        return not self._shows(_PROBE) and self._shows(_as_parts(_PROBE))

    def render(self, messages: Sequence[Message]) -> str:
        """The prompt that asks for the assistant's next turn. Raises ChatError."""
        return self.render_turns([{"role": role, "content": text} for role, text in messages], {})

    def render_turns(
        self, turns: list[dict[str, Any]], variables: Mapping[str, Any], continue_last: bool = False
    ) -> str:
        """Of messages as templates read them. Raises ChatError."""
        if not continue_last:
            return self._render(self._shaped(turns), variables, MAX_RENDER_CPU_S)
        last = turns[-1] | {"content": (turns[-1]["content"] or "") + _CONTINUE_HERE}
        text = self.render_turns([*turns[:-1], last], {**variables, "add_generation_prompt": False})
        before, found, after = text.rpartition(_CONTINUE_HERE.strip())
        if not found:
            raise ChatError("it drops the text of the last message, which is to be continued")
        return before if after.startswith(" ") else before.rstrip()  # it trims messages

    def try_turns(self, turns: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """For a small chat, to learn what the template does with it. Empty: it is refused."""
        return self._try(self._shaped(turns), variables)

    def check(self) -> None:
        """Raises ChatError if it is not Jinja, or could show no chat."""
        try:
            self._template  # noqa: B018
        except TemplateSyntaxError as error:
            raise ChatError(f"line {error.lineno}: {error.message}") from None
        if self._source.lstrip().startswith(('{"', "{\n")) or not self.mentions("messages"):
            raise ChatError("it must be a Jinja template that shows `messages`")

    def mentions(self, word: str) -> bool:
        return word in self._source

    def _shaped(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self._needs_parts:
            return turns
        return [turn | {"content": _as_parts(turn["content"] or "")} for turn in turns]

    def _shows(self, content: object) -> bool:
        return _PROBE in self._try([{"role": "user", "content": content}], {})

    def _try(self, turns: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._render(turns, variables, _MAX_TRIAL_CPU_S)
        except ChatError:
            return ""

    def _render(self, turns: list[dict[str, Any]], given: Mapping[str, Any], cpu_s: float) -> str:
        variables = {**self._variables, **_DEFAULTS, **given, "messages": turns}
        pieces, chars = [], 0
        try:
            template = self._template  # compiling it does not count
            variables[_DEADLINE] = time.thread_time() + cpu_s
            for piece in template.generate(variables):
                chars += len(piece)
                _check_size(chars)
                pieces.append(piece)
        except Exception as error:  # a template can raise anything that Python can
            raise ChatError(str(error) or type(error).__name__) from None
        return "".join(pieces)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox guards Python's internals. This adds bounds on the usual ways to run away."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise, strftime_now=_format_now)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Checking `message.role` and `loop.first` would take most of a long chat's rendering."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.thread_time() > context[_DEADLINE]:
            raise ChatError(f"it ran for more than {MAX_RENDER_CPU_S:g} s")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sequence) and isinstance(times, int):
                    _check_size(len(repeated) * times)
        elif isinstance(left, int) and left.bit_length() * right > _MAX_POWER_BITS:
            raise ChatError(f"it makes a number of more than {_MAX_POWER_BITS} bits")
        return super().call_binop(context, operator, left, right)


def _check_size(chars: int) -> None:
    if chars > MAX_RENDERED_CHARS:
        raise ChatError(f"it makes more than {MAX_RENDERED_CHARS:,} characters")


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    allowed = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **allowed)


def _raise(message: object) -> NoReturn:
    raise ChatError(message)


def _format_now(pattern: str) -> str:
    return time.strftime(pattern)
