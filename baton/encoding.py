"""Turns the bytes of a file that a person saved into text."""

import math

from charset_normalizer import from_bytes

_WITH_BOM = ["utf_16", "utf_32"]
# Any bytes at all are Latin-1, so it takes the few that Windows-1252 leaves undefined.
_WINDOWS = ["cp1252", "latin_1"]
_UTF_16_BY_FIRST_ZERO = {0: ["utf_16_be"], 1: ["utf_16_le"]}


def encoding_of(data: bytes, windows: bool = True) -> str:
    """UTF-8, UTF-16, UTF-32 or, with `windows`, Windows-1252, which takes even damaged text."""
    # Left to judge which reading looks most like language, the library takes some valid UTF-8 for
    # Windows text or for UTF-16. With a sample of one byte, the first encoding that fits wins.
    encodings = _WITH_BOM + _UTF_16_BY_FIRST_ZERO.get(data.find(0), ["utf_8", *_WINDOWS * windows])
    match = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=encodings,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise UnicodeError("the text is damaged or cut short; save it as UTF-8")
    return match.encoding


def decode(data: bytes, windows: bool = True) -> str:
    """The text, with no byte order mark. Raises UnicodeError."""
    return data.decode(encoding_of(data, windows)).removeprefix("\ufeff")
