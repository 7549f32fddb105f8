"""Cuts a batch's input file into numbered lines, a chunk at a time."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import NamedTuple

MAX_LINE_BYTES = 8 * 2**20

_BLANK = " \t\x1a\xa0\ufeff"  # a byte order mark is found inside files that were joined


class TextLine(NamedTuple):
    number: int  # as an editor counts, so with the blank ones
    pieces: list[bytes] | None  # in UTF-8. None: it is over MAX_LINE_BYTES


class LineSplitter:
    """It takes UTF-8, UTF-16 and UTF-32 with any line ends, and leaves out blank lines."""

    def __init__(self) -> None:
        self.number = 1  # of the line that is being read
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._pieces: list[bytes] = []
        self._line_bytes = 0

    def split(self, chunk: bytes) -> Iterator[TextLine]:
        """The lines that end in it. An empty chunk ends the file. Raises UnicodeError."""
        if self._decoder is None:
            # Damaged UTF-8 is let through, so that the parser can name its line.
            decoder = codecs.getincrementaldecoder(json.detect_encoding(chunk))("surrogateescape")
            self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        *whole, rest = self._decoder.decode(chunk, final=not chunk).split("\n")
        for text in whole:
            self._add(text)
            yield from self._end_line()
        self._add(rest)
        if not chunk:
            yield from self._end_line()

    def _add(self, text: str) -> None:
        if not self._line_bytes and not text.strip(_BLANK):
            return
        self._pieces.append(text.encode(errors="surrogateescape"))
        self._line_bytes += len(self._pieces[-1])
        if self._line_bytes > MAX_LINE_BYTES:
            self._pieces.clear()

    def _end_line(self) -> Iterator[TextLine]:
        number, pieces, line_bytes = self.number, self._pieces, self._line_bytes
        self.number, self._pieces, self._line_bytes = number + 1, [], 0
        if line_bytes:
            yield TextLine(number, pieces or None)
