"""A file's lines, whatever its encoding, line ends and compression."""

import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

from baton.encoding import decode, encoding_of
from baton.workload.trace.fields import TraceError

Lines = Iterator[tuple[int, str]]  # each with its number, from 1

MAX_LINE_CHARS = 2**26  # room for a whole trace as one JSON array

# Joined files may differ in encoding, so lines are split as bytes and decoded one by one. UTF-16
# and UTF-32, which have zero bytes, cannot be split that way.
_BYTES = "latin_1"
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
            start = data.peek(4)
            if kind := _NOT_TEXT.get(start[:4]):
                raise TraceError(f"the file is {kind}; save it as CSV or JSONL, plain or with gzip")
            zero = start.find(0)  # the sample ends with its character, so that none is cut in two
            encoding = _BYTES if zero < 0 else encoding_of(start[: max(4, zero // 2 * 2 + 2)])
            with io.TextIOWrapper(data, encoding) as text:
                yield _numbered(text)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise TraceError("the gzip data is damaged or cut short") from None
    except UnicodeError:
        raise TraceError("the text is damaged or cut short; save it as UTF-8") from None
    except OSError as error:
        raise TraceError(error.strerror or str(error)) from None


def _numbered(text: io.TextIOWrapper) -> Lines:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_LINE_CHARS + 1)):
            return
        if "\0" in line:
            raise TraceError(f"line {number}: it has a zero byte, so the file is not text")
        if len(line) > MAX_LINE_CHARS:
            raise TraceError(f"line {number}: it is longer than {MAX_LINE_CHARS:,} characters")
        if text.encoding == _BYTES and not line.isascii():
            line = decode(line.encode(_BYTES))
        yield number, line.lstrip("\ufeff")
