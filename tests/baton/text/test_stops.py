from hypothesis import given, settings
from hypothesis import strategies as st

from baton.text import StopFilter


def test_a_stop_string_over_two_pieces_is_never_sent():
    stop = StopFilter(["END"])
    assert [stop.push(piece) for piece in ("the E", "ND of", " it")] == ["the ", "", ""]
    assert (stop.matched, stop.flush()) == (True, "")


def test_a_false_start_is_sent_once_it_is_known_to_be_one():
    stop = StopFilter(["END"])
    assert [stop.push(piece) for piece in ("EN", "E", "MY E")] == ["", "EN", "EMY "]
    assert (stop.matched, stop.flush()) == (False, "E")


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.lists(st.text("abc", max_size=3), max_size=8),
)
def test_exactly_the_text_that_cannot_be_part_of_a_stop_string_is_sent(stops, pieces):
    stop, seen, sent = StopFilter(stops), "", ""
    for piece in pieces:
        seen, sent = seen + piece, sent + stop.push(piece)
        matches = [seen.index(each) for each in stops if each in seen]
        assert stop.matched == bool(matches)
        if matches:
            assert sent + stop.flush() == seen[: min(matches)]
            return
        doubtful = [i for i in range(len(seen)) if any(s.startswith(seen[i:]) for s in stops)]
        assert sent == seen[: min(doubtful, default=len(seen))]
    assert sent + stop.flush() == seen
