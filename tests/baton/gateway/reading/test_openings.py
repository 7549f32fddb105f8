import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.gateway.http.sessions import NO_SESSION
from baton.gateway.reading.openings import recognise

SYSTEM, ANSWER = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "a"}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}


def user(content):
    return {"role": "user", "content": content}


def marked(text):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


def image(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


def session(**body):
    return recognise(NO_SESSION, body)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"messages": [SYSTEM, user("q")]}, {"messages": [SYSTEM, user("q"), ANSWER, user("r")]}),
        ({"messages": [user(marked("q"))]}, {"messages": [user("q"), ANSWER, user(marked("r"))]}),
        ({"messages": [ANSWER, user("q"), SYSTEM]}, {"messages": [ANSWER, user("q"), ANSWER]}),
        ({"input": "q"}, {"input": [user([{"type": "input_text", "text": "q"}]), CALL]}),
    ],
)
def test_every_turn_of_a_conversation_has_one_key(first, later):
    first, later = session(**first), session(**later)
    assert first.cell_key == later.cell_key != ""
    assert first.is_first_turn and not later.is_first_turn and not later.id


def test_conversations_that_share_only_their_start_have_different_keys():
    openings = [
        [user("a")],
        [user("b")],
        [user("a"), user("b")],
        [user(image("1"))],
        [user(image("2"))],
    ]
    keys = [session(messages=[SYSTEM, *opening, ANSWER]).cell_key for opening in openings]
    keys += [session(system=system, messages=[user("a")]).cell_key for system in "xy"]
    assert len(set(keys)) == len(keys)


def test_a_plain_prompt_is_recognised_by_its_start_once_it_is_long():
    for start, more in (("x" * 1024, "y"), ([1] * 256, [2])):
        key = session(prompt=start).cell_key
        assert key and session(prompt=start + more).cell_key == key
        assert session(prompt=more + start).cell_key != key
        assert session(prompt=start[1:]) == NO_SESSION


def test_a_system_prompt_alone_is_no_conversation():
    assert session(messages=[SYSTEM]) == NO_SESSION


NAMES = st.sampled_from(["messages", "input", "prompt", "system", "role", "content", "text"])
VALUES = st.recursive(
    st.sampled_from([None, 1, "user", "\ud800", user("q")]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(NAMES, VALUES))
def test_any_body_is_read_without_an_error_and_gets_no_id(body):
    assert session(**body).id == ""
