"""A schema that is made strict unasked must never be the cause of a refusal."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from baton.gateway.responses.strict import has_strict_form

NAMES = st.text(max_size=4)
SCALARS = st.sampled_from(["string", "integer", "number", "boolean", "null"])
LEAVES = st.fixed_dictionaries(
    {"type": SCALARS | st.lists(SCALARS, min_size=1, max_size=3)}, optional={"title": NAMES}
) | st.fixed_dictionaries({"type": st.just("string"), "enum": st.lists(NAMES, min_size=1)})


def closed(properties):
    rest = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **rest}


def around(inner):
    return (
        st.dictionaries(NAMES, inner, max_size=3).map(closed)
        | inner.map(lambda items: {"type": "array", "items": items})
        | st.lists(inner, min_size=1, max_size=3).map(lambda options: {"anyOf": options})
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.recursive(LEAVES, around, max_leaves=5))
def test_a_schema_of_the_strict_form_compiles(inner):
    assert has_strict_form(schema := closed({"a": inner}))
    assert LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema))) == ""


def test_one_that_nothing_fits_or_that_is_too_deep_lacks_the_form():
    deep = {"type": "null"}
    for _ in range(12):
        deep = closed({"a": deep})
    for inner in (
        deep,
        {"anyOf": []},
        {"type": "string", "enum": []},
        {"type": "null", "enum": ["a"]},
    ):
        assert not has_strict_form(closed({"a": inner}))
