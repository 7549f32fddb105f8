"""Rewrites a Lark grammar as a regular expression, which a JSON Schema can hold a string to."""

import json
import re
from collections.abc import Iterator

from baton.gateway.http.errors import shortened

_MAX_PATTERN_CHARS = 2**14
_MAX_DEPTH = 32
# A string that is never closed is a token too, or each of its quotes would start a new search.
_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#)[^\n]* | \n\s*(?=\|) | ->[ \t]*\w+
    | (?P<token>
        "(?:[^"\\\n]|\\.)*(?:"i?)? | /(?:[^/\\\n]|\\.)+(?:/[ims]*)? | %?[A-Za-z_][\w.]* | \.\.
        | ~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)? | \{\d+(?:,\d*)?\} | \n\s* | .
    )""",
    re.VERBOSE | re.ASCII,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?", **{mark: mark for mark in ")|+*?"}}
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "CR": r"\r",
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "FLOAT": _FLOAT,
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "LCASE_LETTER": "[a-z]",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "SIGNED_INT": "[+-]?[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}


class _NotRegular(Exception):
    """It is recursive, or its expression would be too long."""


def to_regex(grammar: str) -> str | None:
    """None: it is recursive, or expands too far. Raises ValueError, with what is wrong with it."""
    try:
        return _Rules(grammar).expand("start", _MAX_DEPTH)
    except _NotRegular:
        return None
    except KeyError as missing:
        raise ValueError(f"does not define {shortened(missing.args[0])!r}") from None


class _Rules:
    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._patterns: dict[str, str] = {}
        self._gap = ""  # what may follow any terminal in a rule
        ignored = []
        for line in _lines(grammar):
            match line[1:] if line[0] == "?" else line:
                case ["%import", "common", "(", *names, ")"]:
                    self._patterns |= {name: _COMMON[name] for name in names[::2]}
                case ["%import", path]:
                    name = path.removeprefix("common.")
                    self._patterns[name] = _COMMON[name]
                case ["%ignore", *body]:
                    ignored.append(body)
                case [name, ":", *body]:
                    self._bodies[name] = body
                case _:
                    raise ValueError(f"has {shortened(' '.join(line))!r}, which is not a rule")
        if ignored:
            self._gap = f"(?:{'|'.join(self._join(body, '', _MAX_DEPTH) for body in ignored)})*"

    def expand(self, name: str, depth: int) -> str:
        if name not in self._patterns:
            if not depth:
                raise _NotRegular
            gap = "" if name.isupper() else self._gap
            self._patterns[name] = self._join(self._bodies[name], gap, depth - 1)
        return self._patterns[name]

    def _join(self, body: list[str], gap: str, depth: int) -> str:
        pattern, rest = "", body[::-1]
        while rest:
            token = rest.pop()
            if token in _OPERATORS or (token[0] in "~{" and token[1:]):
                pattern += _OPERATORS.get(token) or "{" + ",".join(_bounds(token)) + "}"
            elif len(rest) > 1 and rest[-1] == "..":
                pattern += f"(?:[{_literal(token)}-{_literal(rest[-2])}]{gap})"
                del rest[-2:]
            elif token[0] in '"/' and token[1:]:
                pattern += f"(?:{_terminal(token)}{gap})"
            elif token.isupper() and gap:
                pattern += f"(?:(?:{self.expand(token, depth)}){gap})"
            else:
                pattern += f"(?:{self.expand(token, depth)})"
            if len(pattern) > _MAX_PATTERN_CHARS:
                raise _NotRegular
        return pattern


def _lines(grammar: str) -> Iterator[list[str]]:
    line: list[str] = []
    for found in _TOKEN.finditer(grammar + "\n"):
        if (token := found["token"]) and not token.isspace():
            line.append(token)
        elif token and line:
            yield line
            line = []


def _bounds(repeat: str) -> list[str]:
    return re.split(r"\.\.|,", re.sub(r"[~{}\s]", "", repeat))


def _terminal(token: str) -> str:
    text = token.rstrip("ims")
    if not (flags := token[len(text) :]) and text[0] == '"':
        return _literal(text)
    if len(text) < 2 or text[-1] != text[0]:
        raise ValueError(f"has {shortened(token)!r}, which is not closed")
    return f"(?{flags}:{text[1:-1] if text[0] == '/' else _literal(text)})"


def _literal(token: str) -> str:
    try:
        text = json.loads(token) if token[0] == '"' else None
    except ValueError:
        text = None
    if text is None:
        raise ValueError(f"has {shortened(token)!r}, which is not a string as JSON writes one")
    return re.sub(r"[\\.+*?()|\[\]{}^$-]", r"\\\g<0>", text)
