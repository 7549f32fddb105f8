"""Checks a caller's grammar, and builds larger ones in llguidance's form of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from baton.text.grammar_process import TooDeep, TooSlow, compile_lark
from baton.v1.common_pb2 import Grammar

MAX_GRAMMAR_CHARS = 262_144
MAX_CHOICES = 4_096
MAX_COMPILE_CPU_S = 1.0

ANY_TEXT = "/(?s:.*)/"

_MAX_ERROR_CHARS = 300
# As templates write JSON, or with no spaces. A model that may add more can do so without end.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class GrammarError(ValueError):
    """The message may quote the grammar, so keep it out of logs."""


class GrammarTooBig(GrammarError):
    """It has used up the time for the request's grammars."""


class Lark:
    """A grammar under construction. Each method returns an expression to use in further rules."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """llguidance matches the tokens in `special_ids` by id only, and never as text."""
        self._special_ids = special_ids
        self._names: dict[tuple[str, str], str] = {}
        self._chars = 0

    def rule(self, expression: str) -> str:
        return self._define("r", expression)

    def either(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def text(self, text: str) -> str:
        """Exactly this text, with each special token in it as that token."""
        found = sorted(filter(text.__contains__, self._special_ids), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return " ".join(self._token(piece) or quoted(piece) for piece in pieces if piece)

    def json(self, schema: Mapping[str, Any]) -> str:
        """A JSON value on one line that fits the schema."""
        try:
            text = json.dumps({**schema, "x-guidance": _ONE_LINE})
        except RecursionError:
            raise GrammarError("is nested too deeply") from None
        return self.rule(f"%json {text}")

    def without(self, marker: str, terminal: str = ANY_TEXT) -> str:
        """A text that matches `terminal` and does not hold the marker."""
        return self._define("T", f"({terminal}) & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})")

    def until(self, marker: str, terminal: str = ANY_TEXT) -> str:
        """Such a text, and then the marker."""
        text = self.without(marker, terminal)
        if token := self._token(marker):
            return f"{text} {token}"
        # One terminal, as the lexer would take the marker's start for text and never go back.
        return self._define("T", f"{text} {quoted(marker)}")

    def embed(self, grammar: Grammar) -> str:
        """A caller's grammar. Raises GrammarError."""
        match grammar.WhichOneof("kind"):
            case "json_schema":
                return self.json(_schema(grammar.json_schema))
            case "regex":
                return regex(grammar.regex)
            case "choices":
                return self._define("T", " | ".join(map(quoted, grammar.choices.texts)))
        return self.rule(f"%lark {{\n{grammar.lark}\n}}")

    def source(self, start: str) -> str:
        rules = (f"{name}: {expression}\n" for (_, expression), name in self._names.items())
        return f"start: {start}\n{''.join(rules)}"

    def _token(self, text: str) -> str | None:
        return f"<[{self._special_ids[text]}]>" if text in self._special_ids else None

    def _define(self, prefix: str, expression: str) -> str:
        if (key := (prefix, expression)) not in self._names:
            self._chars += len(expression)
            check_size(self._chars)
            self._names[key] = f"{prefix}{len(self._names)}"
        return self._names[key]


class Validator:
    """Checks the grammars of one request, which share a limit of time."""

    def __init__(self) -> None:
        self._left_s = MAX_COMPILE_CPU_S

    def check(self, source: str) -> None:
        """Slow. Raises GrammarError, whose message lacks a subject."""
        check_size(len(source))
        try:
            if self._left_s < 0.001:
                raise TooSlow
            error, cpu_s = compile_lark(source, self._left_s)
        except TooDeep:
            raise GrammarTooBig("is nested too deeply, by its references or its rules") from None
        except TooSlow:
            limit = f"{MAX_COMPILE_CPU_S:g} s"
            raise GrammarTooBig(f"is too big: it takes more than {limit} to compile") from None
        self._left_s -= cpu_s
        if error:
            raise GrammarError(f"cannot be compiled: {_cause(error)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def check(grammar: Grammar) -> None:
    """Slow. Raises GrammarError, whose message starts with the field at fault."""
    if (kind := grammar.WhichOneof("kind")) is None:
        raise GrammarError("grammar must have one of json_schema, regex, choices and lark")
    texts = grammar.choices.texts if kind == "choices" else [getattr(grammar, kind)]
    if not 1 <= len(texts) <= MAX_CHOICES:
        raise GrammarError(
            f"grammar.choices has {len(texts):,} texts, and needs from 1 to {MAX_CHOICES:,}"
        )
    try:
        check_size(sum(map(len, texts)))
        lark = Lark({})
        Validator().check(grammar.lark if kind == "lark" else lark.source(lark.embed(grammar)))
    except GrammarError as error:
        raise GrammarError(f"grammar.{kind} {error}") from None


def _cause(error: str) -> str:
    """Without the lines that point into a source, which one who sent a schema has never seen."""
    lines = [each for each in error.splitlines() if not re.match(r"\s*(\d*\s*\||\^+$)", each)]
    cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(" ".join(lines).split()))
    half = _MAX_ERROR_CHARS // 2
    return cause if len(cause) <= _MAX_ERROR_CHARS else f"{cause[:half]} ... {cause[-half:]}"


def check_size(chars: int) -> None:
    if chars > MAX_GRAMMAR_CHARS:
        raise GrammarError(f"has {chars:,} characters, and the limit is {MAX_GRAMMAR_CHARS:,}")


def _schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"is not JSON: {error}") from None
    if schema is not True and not isinstance(schema, dict):
        raise GrammarError("must be a JSON object")
    return {} if schema is True else schema
