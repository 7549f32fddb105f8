"""Reads text that is still arriving, as if it were all there.

Each method is a generator, used with `yield from`, that waits until it has enough text. So what is
read never depends on where the text was cut, and no character is looked at more than a few times.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from baton.text.stops import partial_match

MAX_CALL_CHARS = 1_048_576
# White space beside a marker belongs to the format, up to this much.
MAX_SPACE_CHARS = 64

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]

_SPACES = " \t\r\n"
_SPACE = re.compile(f"[{_SPACES}]{{0,{MAX_SPACE_CHARS}}}")
_NAME = re.compile(r"[^\n<>\[{]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")


class Malformed(Exception):
    """What was read is not a call. It goes back to the caller as text."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []
        self._taken_chars = 0

    def peek(self, *literals: str) -> Reading[str]:
        """The one of these that comes next, after any white space, or "". Nothing is read."""
        while True:
            start = _end_of(_SPACE, self._text, self._at)
            undecided = False
            for literal in literals:
                ahead = self._text[start : start + len(literal)]
                if ahead == literal:
                    return literal
                undecided |= literal.startswith(ahead)
            if self._ended or not undecided:
                return ""
            yield

    def accept(self, literal: str) -> Reading[bool]:
        """Reads it, with the white space before it, if it comes next."""
        if found := bool((yield from self.peek(literal))):
            self._take(_end_of(_SPACE, self._text, self._at) + len(literal))
        return found

    def expect(self, literal: str) -> Reading[None]:
        """The same, but raises Malformed if it does not come next."""
        if not (yield from self.accept(literal)):
            raise Malformed

    def name(self) -> Reading[str]:
        """Reads up to the end of the line or an opening bracket, or `>`."""
        if not (name := (yield from self._span(_NAME)).strip()):
            raise Malformed
        return name

    def until(self, marker: str) -> Reading[str]:
        """Reads through the marker, and returns what came before it."""
        pieces = []
        while (found := self._text.find(marker, self._at)) < 0:
            pieces.append(self._take(max(len(self._text) - len(marker) + 1, self._at)))
            yield from self._more()
        pieces.append(self._take(found))
        self._take(found + len(marker))
        return "".join(pieces)

    def json_object(self) -> Reading[dict[str, Any]]:
        """Reads a JSON object, whose strings may hold any marker."""
        yield from self.expect("{")
        first, depth = len(self._taken), 1
        while depth:
            yield from self._span(_BETWEEN_STRINGS)
            if self._text[self._at] not in '"{}[]':
                raise Malformed
            if (char := self._take(self._at + 1)) == '"':
                yield from self._rest_of_string()
            else:
                depth += 1 if char in "{[" else -1
        try:  # models do write line breaks in strings
            value: dict[str, Any] = json.loads("{" + "".join(self._taken[first:]), strict=False)
        except (ValueError, RecursionError):
            raise Malformed from None
        return value

    def _rest_of_string(self) -> Reading[None]:
        while True:
            yield from self._span(_IN_STRING)
            if self._take(self._at + 1) == '"':
                return
            while self._at == len(self._text):
                yield from self._more()
            self._take(self._at + 1)  # what the backslash escapes

    def _span(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads a run of characters, up to one that is there and does not belong."""
        pieces = [self._take(_end_of(pattern, self._text, self._at))]
        while self._at == len(self._text):
            yield from self._more()
            pieces.append(self._take(_end_of(pattern, self._text, self._at)))
        return "".join(pieces)

    def _more(self) -> Reading[None]:
        if self._ended:
            raise Malformed
        yield

    def _take(self, end: int) -> str:
        room = MAX_CALL_CHARS - self._taken_chars
        piece = self._text[self._at : min(end, self._at + room)]
        self._taken.append(piece)
        self._taken_chars += len(piece)
        self._at += len(piece)
        if self._at < end:
            raise Malformed
        return piece


class AnswerReader(Reader):
    """With what only the parser of a whole answer needs."""

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self) -> None:
        self._ended = True

    def release(self) -> str:
        """What has been read since the last release."""
        text = "".join(self._taken)
        self._taken, self._taken_chars = [], 0
        return text

    def rest(self) -> str:
        text, self._text, self._at = self._text[self._at :], "", 0
        return text

    def skip_newlines(self) -> Reading[None]:
        while True:
            while self._text.startswith("\n", self._at):
                self._at += 1
            if self._ended or self._at < len(self._text):
                return
            yield

    def pass_until(self, marker: str, emit: Callable[[str], None]) -> Reading[bool]:
        """Passes on the text before the marker or the end, but for the white space just there."""
        while True:
            text, start = self._text, self._at
            end = found = text.find(marker, start)
            if found < 0:
                end = len(text) if self._ended else start + partial_match(text[start:], marker)
            last = text[max(end - MAX_SPACE_CHARS, start) : end]
            self._at = end - len(last) + len(last.rstrip(_SPACES))
            emit(text[start : self._at])
            if found >= 0 or self._ended:
                return found >= 0
            yield


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    assert found, "each pattern matches the empty text"
    return found.end()
