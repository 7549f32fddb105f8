"""Finds the requests in JSONL, in a JSON array, and in CSV with any separator."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator

from baton.workload.trace.fields import (
    REQUIRED,
    Entry,
    TraceError,
    excerpt,
    known_fields,
    locate,
    make_entry,
    squeeze,
)
from baton.workload.trace.lines import Lines

_SEPARATORS = ",;\t| "
_MAX_TITLE_LINES = 50
_COMMENT = ("#", "//", "```")
_FOOTERS = ("total", "totals", "grandtotal", "sum")  # what a spreadsheet adds below the rows
_JSON_START = re.compile(r'\s*(\{\s*("|\'|\}|$)|\[\s*(\{|\]|$))')
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")


def find_entries(lines: Lines) -> tuple[Iterator[Entry], str]:
    """The requests, and the separator of their columns. JSON counts as comma-separated."""
    titles: list[tuple[int, str]] = []
    for number, line in lines:
        if _JSON_START.match(line):
            return _json_entries(itertools.chain(titles, [(number, line)], lines)), ","
        if header := _header(number, line):
            return _csv_entries(lines, number, *header), header[1]
        if line.strip():
            titles.append((number, line))
        if len(titles) > _MAX_TITLE_LINES:
            break
    if not titles:
        raise TraceError("the file is empty")
    number, line = max(titles, key=lambda title: len(known_fields(_split(title[1])[0])))
    raise TraceError(
        f"line {number}: {excerpt(line.strip())} is neither a JSON object nor a header "
        "such as TIMESTAMP,ContextTokens,GeneratedTokens"
    )


def _split(line: str) -> tuple[list[str], str]:
    """The line's cells and their separator, which is the one that reveals the most fields."""
    splits = [([line[:100]], ",")]
    for separator in _SEPARATORS:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            splits.append((cells, separator))
    return max(splits, key=lambda split: len(known_fields(split[0])))


def _header(number: int, line: str) -> tuple[tuple[str, ...], str] | None:
    names, separator = _split(line)
    found = len(known_fields(names).intersection(REQUIRED))
    if found < 2 or (separator == " " and (found < 3 or line.startswith(_COMMENT))):
        return None  # a title may well mention a column
    try:
        locate(tuple(names))
    except ValueError as error:
        raise TraceError(f"line {number}: {error}") from None
    return tuple(names), separator


def _csv_entries(
    lines: Lines, header_line: int, names: tuple[str, ...], separator: str
) -> Iterator[Entry]:
    texts = (text for _, text in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    time_place = locate(names)["timestamp"]
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            raise TraceError(f"line {line}: a quote is not closed or is misplaced") from None
        if cells is None:
            return
        if not "".join(cells).strip() or (
            cells[0].startswith(_COMMENT) and len(cells) < len(names)
        ):
            continue
        time = squeeze(cells[time_place]) if len(cells) > time_place else ""
        if time in _FOOTERS:
            continue
        if time == squeeze(names[time_place]):
            _check_same_header(line, cells, names)
            continue
        if "".join(cells[len(names) :]).strip():
            raise TraceError(
                f"line {line}: it has {len(cells)} cells and the header has {len(names)}; "
                f"put quotes around any value with {separator!r} in it"
            )
        yield make_entry(line, names, cells)


def _check_same_header(line: int, cells: list[str], names: tuple[str, ...]) -> None:
    """Joined files repeat their header."""
    if list(map(squeeze, cells)) != list(map(squeeze, names)):
        raise TraceError(f"line {line}: a second header has other columns than the first")


def _json_entries(lines: Lines) -> Iterator[Entry]:
    first = True
    for number, line in lines:
        text = line.strip()
        if not text or text.startswith(_COMMENT):
            continue
        if first and _JSON_START.match(text) and (text == "{" or text.startswith("[")):
            rest = "".join(more for _, more in lines)
            yield from _objects(number, line + rest)  # an array, or indented objects
            return
        first = False
        if not text.startswith("{"):
            raise TraceError(f"line {number}: {excerpt(text)} is not a JSON object")
        yield from _objects(number, text)


def _objects(first_line: int, text: str) -> Iterator[Entry]:
    line, start, end = first_line, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            pairs, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cut = ", so it may be cut short" if error.pos >= len(text.rstrip()) else ""
            raise TraceError(
                f"line {first_line + error.lineno - 1}: it is not JSON: {error.msg.lower()} "
                f"at column {error.colno}{cut}"
            ) from None
        except (ValueError, RecursionError):
            raise TraceError(f"line {line}: a value is too long or nested too deeply") from None
        if not isinstance(pairs, tuple):
            raise TraceError(f"line {line}: {excerpt(pairs)} is not a JSON object")
        yield make_entry(line, tuple(name for name, _ in pairs), [value for _, value in pairs])


_DECODER = json.JSONDecoder(object_pairs_hook=tuple)  # a dict would hide a repeated key
