"""Numbers as spreadsheets write them: 12.0, 1e3, 1,234.5, 1.234,5 and 1 234."""

import re
from collections.abc import Iterable

from baton.workload.trace.fields import Cell

Number = int | float

_MARKS = (".", ",")
_OTHER_GROUPING = r"[ '\u00a0\u2009\u202f\u2019]"
_SPELLINGS = {
    mark: re.compile(
        rf"(?P<sign>[+-]?)(?P<whole>[1-9]\d{{0,2}}(?:(?:\{other}|{_OTHER_GROUPING})\d{{3}})+|\d*)"
        rf"(?:\{mark}(?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?"
    )
    for mark, other in (_MARKS, _MARKS[::-1])
}


def _readings(text: str) -> dict[str, Number]:
    """What `text` means with each decimal mark under which it is a number."""
    if len(text) > 60:
        return {}
    if text.isdecimal():
        return dict.fromkeys(_MARKS, int(text))
    return {mark: number for mark in _MARKS if (number := _spelled(text, mark)) is not None}


def _spelled(text: str, mark: str) -> Number | None:
    match = _SPELLINGS[mark].fullmatch(text.replace("\u2212", "-"))
    if not match or not (match["whole"] or match["fraction"]):
        return None
    whole = match["sign"] + re.sub(r"\D", "", match["whole"])
    if match["fraction"] is None and not match["exponent"]:
        return int(whole)
    return float(f"{whole}.{match['fraction'] or 0}{match['exponent'] or ''}")


def is_number(value: object) -> bool:
    if isinstance(value, str):
        return bool(_readings(value))
    return isinstance(value, int | float) and not isinstance(value, bool)


def infer_mark(counts: Iterable[Cell], others: Iterable[Cell], separator: str) -> str | None:
    """The file's decimal mark, if anything in it shows which it is."""
    for cell in others:
        if mark := _only_mark(cell.value, whole=False):
            return mark
    for cell in counts:
        if mark := _only_mark(cell.value, whole=True):
            return mark
    # Where the comma is the decimal mark, it does not separate columns.
    return "." if separator == "," else None


def _only_mark(value: object, whole: bool) -> str | None:
    if not isinstance(value, str) or value.isdecimal():
        return None
    readings = _readings(value)
    if whole and len(readings) > 1:
        readings = {mark: number for mark, number in readings.items() if number % 1 == 0}
    return next(iter(readings)) if len(readings) == 1 else None


def read_number(cell: Cell, mark: str | None) -> Number:
    value = _from_text(cell, cell.value, mark) if isinstance(cell.value, str) else cell.value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise cell.error("which is not a number")
    if not abs(value) <= 1e30:  # so written, it refuses NaN too
        raise cell.error("which is not a finite number of a usable size")
    return value


def read_whole(cell: Cell, mark: str | None, least: int, most: int) -> int:
    value = read_number(cell, mark)
    if value % 1 or not least <= value <= most:
        raise cell.error(f"but must be a whole number from {least:,} to {most:,}")
    return int(value)


def _from_text(cell: Cell, text: str, mark: str | None) -> Number | None:
    readings = _readings(text)
    if len(set(readings.values())) <= 1:
        return next(iter(readings.values()), None)
    if mark is None:
        low, high = sorted(readings.values())
        raise cell.error(f"which could be {low:g} or {high:g}; give --decimal-mark point or comma")
    return readings[mark]
