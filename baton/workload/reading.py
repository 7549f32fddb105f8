"""Reads a trace: Mooncake's JSONL or Azure's CSV, as people really save them."""

import functools
import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.config.settings import Settings, option
from baton.workload.rows import TraceRow
from baton.workload.trace.fields import Cell, Entry, TraceError, excerpt, squeeze
from baton.workload.trace.formats import find_entries
from baton.workload.trace.hash_blocks import infer_block_tokens
from baton.workload.trace.lines import open_lines
from baton.workload.trace.numbers import infer_mark, read_number, read_whole
from baton.workload.trace.times import MAX_SPAN_S, UNITS_PER_S, arrivals_s

__all__ = ["ReadingSettings", "TraceError", "read_trace"]

log = logging.getLogger(__name__)

_INT32 = 2**31 - 1
_COUNTS = ("input_length", "output_length", "max_tokens")
_FRACTIONS = ("timestamp", "ttft_slo_ms", "tpot_slo_ms", "think_ms")
_ABSENT = ("null", "none", "na", "n/a", "nan", "-")  # what exports put in an empty cell
_ZERO = re.compile(r"0+([.,]0*)?([eE][+-]?0+)?")
_WHOLE_WITH_POINT = re.compile(r"^(\d+)\.0$")  # as pandas writes a column that has gaps
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")  # as a spreadsheet writes a long number
_BOOLEANS = dict.fromkeys(("true", "yes", "1", "1.0"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "0", "0.0"), False)


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(Settings):
    """Which rows of a trace to read, and what its ambiguous values mean."""

    skip: int = option(0, "Leave out this many of the first requests.", minimum=0, maximum=2**48)
    limit: int | None = option(None, "Take at most this many requests.", minimum=1, maximum=2**48)
    time_unit: str = option(
        "auto", "The unit of timestamps that are numbers.", choices=("auto", *UNITS_PER_S)
    )
    date_order: str = option(
        "auto", "How to read 01/02/2024.", choices=("auto", "day-first", "month-first")
    )
    decimal_mark: str = option("auto", "How to read 1,234.", choices=("auto", "point", "comma"))
    hash_block_tokens: int | None = option(
        None,
        "Prompt tokens that each of a trace's hash_ids stands for. By default, the file shows it.",
        minimum=1,
        maximum=_INT32,
    )


@dataclass(frozen=True)
class Trace:
    rows: list[TraceRow]
    indexes: Sequence[int]  # each row's place among the file's requests, from 0
    skipped_rows: int = 0  # requests that had failed
    warnings: Sequence[str] = ()


def read_trace(path: str | Path, settings: ReadingSettings | None = None) -> list[TraceRow]:
    """The requests in the file's order, with times from the earliest. Raises TraceError."""
    trace = load_trace(path, settings or ReadingSettings())
    for warning in trace.warnings:
        log.warning("trace %r: %s", str(path), warning)
    return trace.rows


def load_trace(path: str | Path, settings: ReadingSettings) -> Trace:
    """`read_trace`, for a caller that reports what was left out or inferred."""
    try:
        with open_lines(Path(path)) as lines:
            found, separator = find_entries(lines)
            skipped = sum(1 for _ in itertools.islice(found, settings.skip))
            entries = list(itertools.islice(found, settings.limit))
        if not entries:
            cause = f"--skip is {settings.skip:,}, and it has only {skipped:,} requests"
            raise TraceError(cause if skipped else "it has no requests")
        return _trace(entries, separator, settings)
    except TraceError as error:
        raise TraceError(f"trace {str(path)!r}: {error}") from None


def _trace(entries: list[Entry], separator: str, settings: ReadingSettings) -> Trace:
    kept = {index: e for index, e in enumerate(entries, settings.skip) if not _failed(e)}
    warnings = []
    if skipped := len(entries) - len(kept):
        first = next(filter(_failed, entries))["timestamp"].line
        if not kept:
            raise TraceError(f"line {first}: neither this request nor any other has tokens")
        warnings.append(
            f"Skipped {skipped:,} of {len(entries):,} rows for having no output or no prompt, "
            f"as when a request failed. The first is on line {first}."
        )
    rows = _rows(list(kept.values()), separator, settings)
    lines = [entry["timestamp"].line for entry in kept.values()]
    warnings += _rounded_sessions(rows, lines)
    if not (size := settings.hash_block_tokens):
        size, remark = infer_block_tokens(rows, lines)
        warnings += filter(None, [remark])
    rows = [row._replace(hash_block_tokens=size) for row in rows]
    return Trace(rows, list(kept), skipped, warnings)


def _rounded_sessions(rows: list[TraceRow], lines: list[int]) -> list[str]:
    for row, line in zip(rows, lines, strict=True):
        if _ROUNDED.fullmatch(row.session_id):
            return [
                f"On line {line}, session_id {excerpt(row.session_id)} is a rounded number, so "
                "sessions may have been merged. Export that column as text."
            ]
    return []


def _failed(entry: Entry) -> bool:
    """Logs of real traffic keep the requests that failed, with a count of 0 or with none."""
    cells = (_given(entry, "input_length"), _given(entry, "output_length"))
    return any(cell is None or _ZERO.fullmatch(str(cell.value)) for cell in cells)


def _given(entry: Entry, field: str) -> Cell | None:
    cell = entry.get(field)
    absent = cell and isinstance(cell.value, str | float) and str(cell.value).lower() in _ABSENT
    return None if absent else cell


def _rows(entries: list[Entry], separator: str, settings: ReadingSettings) -> list[TraceRow]:
    mark = {"point": ".", "comma": ","}.get(settings.decimal_mark) or infer_mark(
        counts=(entry[field] for entry in entries for field in _COUNTS if field in entry),
        others=(entry[field] for entry in entries for field in _FRACTIONS if field in entry),
        separator=separator,
    )
    names = [squeeze(entries[0][field].name) for field in ("timestamp", "input_length")]
    usual_unit = "ms" if names == ["timestamp", "inputlength"] else None
    times = [entry["timestamp"] for entry in entries]
    arrivals = arrivals_s(times, mark, settings.time_unit, usual_unit, settings.date_order)
    return [_row(entry, at_s, mark) for entry, at_s in zip(entries, arrivals, strict=True)]


def _row(entry: Entry, arrival_s: float, mark: str | None) -> TraceRow:
    given = functools.partial(_given, entry)

    def count(cell: Cell) -> int:
        return read_whole(cell, mark, 1, _INT32)

    max_tokens, priority = given("max_tokens"), given("priority")
    return TraceRow(
        arrival_s=arrival_s,
        input_length=count(entry["input_length"]),
        output_length=count(entry["output_length"]),
        hash_ids=_hash_ids(given("hash_ids")),
        max_tokens=count(max_tokens) if max_tokens else None,
        ignore_eos=_boolean(given("ignore_eos")),
        priority=read_whole(priority, mark, -_INT32 - 1, _INT32) if priority else 0,
        tenant=_name(entry.get("tenant")),
        ttft_slo_ms=_target_ms(given("ttft_slo_ms"), mark),
        tpot_slo_ms=_target_ms(given("tpot_slo_ms"), mark),
        session_id=_WHOLE_WITH_POINT.sub(r"\1", _name(given("session_id"))),
        ends_session=_boolean(given("ends_session")),
        think_ms=_think_ms(given("think_ms"), mark),
    )


def _hash_ids(cell: Cell | None) -> tuple[int, ...]:
    if cell is None:
        return ()
    ids = cell.value
    if isinstance(ids, str):
        ids = re.findall(r"[^\s,;|\[\]()]+", ids)
    if not isinstance(ids, list):
        raise cell.error("but must be a list of whole numbers")
    return tuple(
        item
        if type(item) is int and 0 <= item < 2**64
        else read_whole(Cell(cell.line, f"one of {cell.name}", item), ".", -(2**63), 2**64 - 1)
        for item in ids
    )


def _boolean(cell: Cell | None) -> bool:
    if cell is None:
        return False
    if (value := _BOOLEANS.get(str(cell.value).lower())) is None:
        raise cell.error("but must be true or false")
    return value


def _name(cell: Cell | None) -> str:
    if cell is None:
        return ""
    if not isinstance(cell.value, str | int | float):
        raise cell.error("but must be text")
    return str(cell.value).encode(errors="replace").decode()  # JSON allows lone surrogates


def _target_ms(cell: Cell | None, mark: str | None) -> float:
    if cell is None:
        return 0.0
    if (value := read_number(cell, mark)) < 0:
        raise cell.error("but must be at least 0, which means no target")
    return float(value)


def _think_ms(cell: Cell | None, mark: str | None) -> float | None:
    if cell is None:
        return None
    if not 0 <= (value := read_number(cell, mark)) <= MAX_SPAN_S * 1000:
        raise cell.error("but must be at least 0 and at most a year")
    return float(value)
