"""A Lark grammar's regular expression takes the texts that llguidance takes for the grammar."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton.gateway.reading.lark import to_regex

BYTES = LLTokenizer("byte")
EDITS = r"""
start: "*** Start" LF edit+ "*** Stop" LF?   // a comment
?edit: add
     | "drop " name LF -> drop
add: "add " name LF ("+" /[^\n]*/ LF)+
name: /[a-z\/.]+/

%import common.LF
"""
SUMS = """
start: NUMBER (SIGN NUMBER)~1..2 [UNIT]
SIGN: "+" | "-"
UNIT: "km"i | ("a".."c"){2}
%import common (NUMBER, WS_INLINE)
%ignore WS_INLINE
"""


def takes(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("lark", "text", "fits"),
    [
        (EDITS, '*** Start\nadd a/b.py\n+x = "\\"\n+\ndrop c\n*** Stop', True),
        (EDITS, "*** Start\ndrop c\n*** Stop\n", True),
        (EDITS, "*** Start\n*** Stop", False),
        (EDITS, "*** Start\nadd a\n*** Stop", False),
        (EDITS, "*** Start\ndrop c\n*** Stop\nand more", False),
        (SUMS, "1 + 2.5e3 -3 KM", True),
        (SUMS, "1+2ab", True),
        (SUMS, "1+2ad", False),
        (SUMS, "1 2+3", False),
        (SUMS, "1+2+3+4", False),
    ],
)
def test_a_json_string_with_the_pattern_takes_what_the_grammar_takes(lark, text, fits):
    schema = {"type": "string", "pattern": f"^(?:{to_regex(lark)})$"}
    assert takes(LLMatcher.grammar_from_lark(lark), text) == fits
    assert takes(LLMatcher.grammar_from_json_schema(schema), json.dumps(text)) == fits


def test_a_grammar_that_is_recursive_or_expands_too_far_has_no_expression():
    doubling = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(30))
    assert to_regex('start: "a" | "(" start ")"') is None
    assert to_regex(f'start: r0\n{doubling}r30: "a"') is None


@pytest.mark.parametrize(
    ("lark", "words"),
    [
        ('begin: "a"', "does not define 'start'"),
        ("start: A\n%import other.A", "does not define 'other.A'"),
        ("any words at all", "not a rule"),
        ('start: "\\q"', "not a string"),
        ('start: "a', "not a string"),
        ("start: /a", "not closed"),
    ],
)
def test_a_wrong_grammar_is_refused_with_the_cause(lark, words):
    with pytest.raises(ValueError, match=words):
        to_regex(lark)
