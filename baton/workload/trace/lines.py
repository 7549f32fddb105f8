"""A file's lines, whatever its encoding, line ends and compression."""

import codecs
import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

from baton.workload.trace.fields import TraceError

Lines = Iterator[tuple[int, str]]  # each with its number, from 1

MAX_LINE_CHARS = 2**26  # room for a whole trace as one JSON array

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, with which it starts
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zX": "compressed with xz",
}


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    """Reads no further than the caller does, so the start of a huge trace comes quickly."""
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            data = io.BufferedReader(gzip.GzipFile(fileobj=file)) if packed else file
            encoding = _encoding(data.peek(4)[:4])
            with io.TextIOWrapper(data, encoding, errors="surrogateescape") as text:
                yield _numbered(text)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise TraceError("the gzip data is damaged or cut short") from None
    except UnicodeError:
        raise TraceError("the text is damaged or cut short; save it as UTF-8") from None
    except OSError as error:
        raise TraceError(error.strerror or str(error)) from None


def _encoding(start: bytes) -> str:
    if kind := _NOT_TEXT.get(start):
        raise TraceError(f"the file is {kind}; save it as CSV or JSONL, plain or with gzip")
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    zeros = tuple(place for place, byte in enumerate(start) if byte == 0)
    return "utf-16-le" if zeros == (1, 3) else "utf-16-be" if zeros == (0, 2) else "utf-8"


def _numbered(text: io.TextIOWrapper) -> Lines:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_LINE_CHARS + 1)):
            return
        if "\0" in line:
            raise TraceError(f"line {number}: it has a zero byte, so the file is not text")
        if len(line) > MAX_LINE_CHARS:
            raise TraceError(f"line {number}: it is longer than {MAX_LINE_CHARS:,} characters")
        yield number, line if line.isascii() else _repaired(line)


def _repaired(line: str) -> str:
    """What is not UTF-8 is taken as Windows text. Joined files have a BOM at each seam."""
    try:
        line.encode()
    except UnicodeEncodeError:
        line = line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    return line.lstrip("\ufeff")
