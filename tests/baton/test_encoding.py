import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.encoding import decode

QUICK = settings(derandomize=True, deadline=None, max_examples=60, database=None)
TEXT = st.text(st.characters(exclude_characters="\0\ufeff", codec="utf-8"))


@QUICK
@given(TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_text_is_never_taken_for_another_encoding(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["tenant: café", "0,5,2,€5 ±½\n", "# coding: ascii “q”"])
def test_text_with_no_byte_order_mark_is_read(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_text_that_is_cut_inside_a_character_is_refused():
    with pytest.raises(UnicodeError, match="cut short"):
        decode("name".encode("utf-16-le")[:-1])
