import pytest

from baton.gateway.batches import input_file
from baton.gateway.batches.input_file import LineSplitter

FIRST, SECOND = '{"a": "é\u2028😀\x85"}', '{"b": 2}'


def split(data, chunk_bytes):
    splitter = LineSplitter()
    chunks = [data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes)]
    lines = [line for chunk in (*chunks, b"") for line in splitter.split(chunk)]
    return [(number, pieces and b"".join(pieces)) for number, pieces in lines]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_as_people_save_it_has_the_lines_and_numbers_that_an_editor_shows(encoding):
    for end in ("\n", "\r\n", "\r"):
        for tail in ("", end, f"{end}{end}\x1a"):
            data = (end.join([FIRST, "", " \t", SECOND]) + tail).encode(encoding)
            for chunk_bytes in (4, 5, 7, 1000):
                assert split(data, chunk_bytes) == [(1, FIRST.encode()), (4, SECOND.encode())]


def test_damaged_utf_8_is_left_for_the_parser():
    assert split(b'{"a": "\xe9"}\n{}', 4) == [(1, b'{"a": "\xe9"}'), (2, b"{}")]


def test_a_line_over_the_limit_is_not_kept_and_the_next_is(monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINE_BYTES", 10)
    data = b"\n".join([b"x" * 10, b"x" * 11, b"x" * 50, b"{}"])
    assert split(data, 4) == [(1, b"x" * 10), (2, None), (3, None), (4, b"{}")]
