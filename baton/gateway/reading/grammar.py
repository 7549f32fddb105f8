"""Reads the form that an answer must have, as OpenAI, vLLM, SGLang and llama.cpp ask for it."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from baton.gateway.http import fields
from baton.gateway.http.errors import invalid
from baton.gateway.http.fields import Json, is_list_of
from baton.net.protocol import printable
from baton.text.prompts import check_count
from baton.v1.common_pb2 import Grammar

# GBNF is converted in Python, maybe on the event loop, in a time that is quadratic in its rules.
MAX_GBNF_CHARS = 16_384
MAX_GBNF_RULES = 128

# llguidance's own test takes quadratic time on empty lines.
_LARK = re.compile(r"^[ \t]*(?:%llguidance\b|start[ \t]*:(?!:))", re.MULTILINE)
_ANY_OBJECT = {"type": "object"}

_Reader = Callable[[Any, str], dict[str, Any]]


def _schema(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | str):
        raise invalid(name, "must be a JSON Schema")
    return {"json_schema": value if isinstance(value, str) else fields.json_text(value, name)}


def _any_object(value: object, name: str) -> dict[str, Any]:
    if value is not True:
        raise invalid(name, "must be true or false")
    return _schema(_ANY_OBJECT, name)


def _regex(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, str):
        raise invalid(name, "must be a string")
    return {"regex": value}


def _choices(value: object, name: str) -> dict[str, Any]:
    if not (value and is_list_of(str, value)):
        raise invalid(name, "must be a list of at least one string")
    return {"choices": {"texts": value}}


def _rules(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, str):
        raise invalid(name, "must be a grammar in GBNF or Lark, as a string")
    if _LARK.search(value):
        return {"lark": value}
    check_count(name, len(value), MAX_GBNF_CHARS, "characters")
    check_count(name, value.count("::="), MAX_GBNF_RULES, "rules")
    try:
        return {"lark": gbnf_to_lark(value)}
    except Exception as error:  # the converter raises plain ones too
        problem = f"is not valid GBNF, and has no Lark rule `start`: {printable(str(error))}"
        raise invalid(name, problem) from None


#: The keys of vLLM's `structured_outputs`.
STRUCTURED: dict[str, _Reader] = {
    "json": _schema,
    "json_object": _any_object,
    "regex": _regex,
    "choice": _choices,
    "grammar": _rules,
}
_TOP_LEVEL: dict[str, _Reader] = {
    "guided_json": _schema,
    "guided_regex": _regex,
    "guided_choice": _choices,
    "guided_grammar": _rules,
    "json_schema": _schema,
    "grammar": _rules,
    "regex": _regex,
    "ebnf": _rules,
}
GRAMMAR_FIELDS = ("response_format", "structured_outputs", *_TOP_LEVEL)


def grammar_field(body: Json) -> str | None:
    """The name of a field that asks for a grammar, if any."""
    asking = (name for name in GRAMMAR_FIELDS if body.get(name) not in _nothing(name))
    return next(asking, None)


def read_grammar(body: Json) -> Grammar | None:
    """Raises ApiError and InvalidField. Whoever tokenizes the request checks what it says."""
    given = list(_given(body))
    if not given:
        return None
    (name, value, read), *others = given
    if others:
        raise invalid(name, f"cannot go with {others[0][0]}; an answer has one form")
    kind = read(value, name)
    try:
        return Grammar(**kind)
    except ValueError:
        raise invalid(name, "must be valid Unicode text") from None


def _nothing(name: str) -> tuple[object, ...]:
    """To llama.cpp, a `json_schema` of {} is any JSON."""
    return (None, "") if name in _TOP_LEVEL else (None, {}, {"type": "text"})


def _given(body: Json) -> Iterator[tuple[str, object, _Reader]]:
    form = fields.mapping(body, "response_format")
    if form.get("type") == "json_object":
        yield "response_format", form.get("schema") or _ANY_OBJECT, _schema
    elif form.get("type") == "json_schema":
        spec = form.get("json_schema") or form  # llama.cpp also takes the schema beside the type
        schema = spec.get("schema") if isinstance(spec, dict) else None
        yield "response_format.json_schema.schema", schema, _schema
    elif form and form.get("type") != "text":
        raise invalid("response_format.type", "must be 'text', 'json_object' or 'json_schema'")
    structured = fields.mapping(body, "structured_outputs")
    for key, read in STRUCTURED.items():
        if (value := structured.get(key)) is not None and value is not False:
            yield f"structured_outputs.{key}", value, read
    for name, read in _TOP_LEVEL.items():
        if body.get(name) not in _nothing(name):
            yield name, body[name], read
