import pytest

from baton.adapter.dialects.skipped_tokens import SkippedTokens


@pytest.mark.parametrize(
    ("text", "missing", "last", "expected"),
    [
        (" 🦜", 2, 0x9C, [256, 0xA6, 0x9C]),
        (" 🦜", 4, 0x9C, [*" 🦜".encode()]),
        ("🦜", 2, 0x9C, [257, 0xA6, 0x9C]),
        ("\ufffda", 1, ord("a"), [*"\ufffda".encode()]),
    ],
)
def test_skipped_tokens_are_found_from_their_text_and_count(text, missing, last, expected):
    pieces = [bytes([byte]) for byte in range(256)] + [b" \xf0\x9f", b"\xf0\x9f", b"\x9f\xa6"]
    skipped = SkippedTokens(pieces.__getitem__, len(pieces))
    assert skipped.restore(text.encode(), missing, last) == expected
