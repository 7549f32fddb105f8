"""A caller's grammar is refused by name, and never harms the process that checks it."""

import json

import pytest

from baton.text import grammars
from baton.text.prompts import InvalidField, check_grammar
from baton.v1.common_pb2 import Grammar

CHAIN = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(6000)} | {"d6000": {}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "must have one of"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": "[" * 5000}, "json_schema is not JSON"),
        ({"json_schema": "[]"}, "json_schema must be a JSON object"),
        ({"json_schema": '{"type": "text"}'}, "json_schema cannot be compiled: .*type: text$"),
        ({"json_schema": '{"uniqueItems": true}'}, "uniqueItems"),
        ({"json_schema": json.dumps({"$ref": "#/$defs/d0", "$defs": CHAIN})}, "nested too deeply"),
        ({"regex": "(a"}, "regex cannot be compiled: .*unclosed group"),
        ({"regex": "a" * 300_000}, "regex has 300,000 characters, and the limit is 262,144"),
        ({"choices": {}}, "choices has 0 texts"),
        ({"lark": "start: other"}, 'lark cannot be compiled: unknown name: "other"'),
    ],
    ids=range(11),
)
def test_a_bad_grammar_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InvalidField, match=cause):
        check_grammar(Grammar(**fields))
    check_grammar(Grammar(json_schema='{"type": "object"}'))


def test_a_grammar_that_compiles_slowly_is_given_up(monkeypatch):
    monkeypatch.setattr(grammars, "MAX_COMPILE_CPU_S", 0.002)
    schema = {"properties": {f"p{i}": {"type": "string"} for i in range(3000)}}
    with pytest.raises(InvalidField, match=r"is too big: it takes more than 0\.002 s"):
        check_grammar(Grammar(json_schema=json.dumps(schema)))


def test_a_schema_is_refused_at_each_depth_around_python_s_own_limit():
    for depth in range(880, 1000):
        with pytest.raises(InvalidField):
            check_grammar(Grammar(json_schema='{"items":' * depth + "{}" + "}" * depth))
