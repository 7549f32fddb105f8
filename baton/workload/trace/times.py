"""Turns a column of numbers or dates into seconds since the earliest."""

import functools
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from dateutil.parser import parse, parserinfo

from baton.workload.trace.fields import Cell, TraceError, excerpt, squeeze
from baton.workload.trace.numbers import is_number, read_number

UNITS_PER_S = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, "days": 1 / 86_400}

_EPOCH_S = (1.4e9, 4e9)  # the years 2014 to 2096
MAX_SPAN_S = 366 * 86_400
# dateutil is given the day and the clock apart, and not the zone's name or the seconds. It would
# flip the sign of GMT+0100, drop nanoseconds, and refuse a leap second.
_CLOCK = re.compile(
    r"(?<![\d+])(?P<minute>\d{1,2}:\d\d)(?::(?P<second>[0-5]\d|60)(?:[.,](?P<fraction>\d+))?)?"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*(?P<zone>[a-z]+)?"
    r"\s*(?P<offset>[+-]\d\d?:?(?:\d\d)?)?(?:\s*(?:utc|\(.*\)|\[.*\]))?"
)
_DATE_ORDERS = ("day-first", "month-first")
_MIDNIGHT = datetime(1, 1, 1)


class _Moment(NamedTuple):
    day: str  # as it is written, since what it means may depend on the other rows
    clock_ns: int
    zone: str  # "utc" once a known offset has been taken off


def arrivals_s(
    cells: Sequence[Cell], mark: str | None, unit: str, usual_unit: str | None, date_order: str
) -> list[float]:
    """`unit` and `date_order` may be "auto". `usual_unit` is the format's own, if it has one."""
    if is_number(cells[0].value) or not isinstance(cells[0].value, str):
        ticks = [read_number(cell, mark) for cell in cells]
        per_s = UNITS_PER_S[_unit(cells[0], ticks, usual_unit) if unit == "auto" else unit]
    else:
        ticks, per_s = list(_dates_ns(cells, date_order)), 1e9
    earliest, latest = min(ticks), max(ticks)
    if (latest - earliest) / per_s > MAX_SPAN_S:
        first = cells[ticks.index(earliest)]
        raise cells[ticks.index(latest)].error(
            f"over a year after line {first.line}'s {excerpt(first.value)}; "
            "correct one of them, or give --time-unit"
        )
    return [(tick - earliest) / per_s for tick in ticks]


def _unit(first: Cell, ticks: Sequence[float], usual_unit: str | None) -> str:
    if named := re.search(r"(?:time|timestamp|arrival)(m?s)$", squeeze(first.name)):
        return named[1]
    earliest = min(ticks)
    for unit in ("s", "ms", "us", "ns"):
        if _EPOCH_S[0] <= earliest / UNITS_PER_S[unit] <= _EPOCH_S[1]:
            return unit
    if usual_unit is None and earliest != max(ticks):
        raise first.error(f"a number with no unit; give --time-unit {', '.join(UNITS_PER_S)}")
    return usual_unit or "s"


def _dates_ns(cells: Sequence[Cell], date_order: str) -> list[int]:
    moments = [_moment(cell) for cell in cells]
    for cell, moment in zip(cells, moments, strict=True):
        if moment.zone != moments[0].zone or bool(moment.day) != bool(moments[0].day):
            raise cell.error(
                f"which cannot be compared with line {cells[0].line}'s {excerpt(cells[0].value)}; "
                "give every row a date, and an offset such as +01:00 or none"
            )
    if not moments[0].day:
        return _clocks_ns(cells, moments)
    if len({moment.day for moment in moments}) == 1 and re.search(r"\d", moments[0].day):
        return [moment.clock_ns for moment in moments]  # only differences matter
    readings, errors = [], []
    for order in _DATE_ORDERS if date_order == "auto" else [date_order]:
        days = [_ordinal(moment.day, order) for moment in moments]
        if all(days):
            readings.append([day - days[0] for day in days])
        else:
            errors.append(days.index(0))
    if not readings:
        raise cells[max(errors)].error(
            "which is no date, or not written like the others; write it as 2024-05-31 18:17:03.25"
        )
    for cell, one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise cell.error("which is ambiguous; give --date-order day-first or month-first")
    return [d * 86_400 * 10**9 + m.clock_ns for d, m in zip(readings[0], moments, strict=True)]


def _clocks_ns(cells: Sequence[Cell], moments: Sequence[_Moment]) -> list[int]:
    clocks = [moment.clock_ns for moment in moments]
    if max(clocks) - min(clocks) > 12 * 3600 * 10**9:
        raise cells[clocks.index(min(clocks))].error(
            "which may be before the other rows or after midnight; add the dates"
        )
    return clocks


def _moment(cell: Cell) -> _Moment:
    text = cell.value.lower() if isinstance(cell.value, str) and len(cell.value) < 100 else ""
    if not (match := _CLOCK.search(text)):
        raise _no_time(cell)
    day = (text[: match.start()] + " " + text[match.end() :]).strip()
    if match["second"] is None and (not day or text[match.end() :].startswith((".", ","))):
        raise cell.error(
            "which has lost its date and its hours or seconds, as in a spreadsheet; "
            "export it again in the format yyyy-mm-dd hh:mm:ss.000"
        )
    try:
        minute_s = _utc_minute_s(match["minute"], match["half"] or "", match["offset"] or "")
    except ValueError:
        raise _no_time(cell) from None
    zone = "utc" if match["offset"] or match["zone"] in ("z", "gmt") else match["zone"] or ""
    fraction_ns = int((match["fraction"] or "")[:9].ljust(9, "0"))
    return _Moment(day, (minute_s + int(match["second"] or 0)) * 10**9 + fraction_ns, zone)


@functools.lru_cache(maxsize=2048)
def _utc_minute_s(minute: str, half: str, offset: str) -> int:
    clock = parse(f"{minute} {half} {offset.rstrip(':')}", default=_MIDNIGHT)
    since = clock.replace(tzinfo=None) - _MIDNIGHT - (clock.utcoffset() or timedelta())
    return int(since.total_seconds())


def _no_time(cell: Cell) -> TraceError:
    return cell.error("which is not a time such as 2024-05-31 18:17:03.25")


@functools.lru_cache(maxsize=1024)
def _ordinal(day: str, order: str) -> int:
    """0 if `day` is no date in this order."""
    words = [word if word.isdigit() else word[:3] for word in re.findall(r"\d+|[a-z]+", day)]
    numbers = [word for word in words if word.isdigit()]
    year_first = bool(numbers) and len(numbers[0]) >= 4
    day_first = order == "day-first" and not year_first  # or it would read 2024-02-01 as January
    try:
        date = parse(" ".join(words), default=_MIDNIGHT, dayfirst=day_first, yearfirst=year_first)
    except (ValueError, OverflowError):
        return 0
    # Where the order does not fit, dateutil quietly takes another. It also fills in missing parts.
    if len(numbers) == 3:
        fits = int(numbers[year_first]) == (date.day if day_first else date.month)
    elif len(numbers) == 2:
        fits = date.year > 1 and any(map(parserinfo().month, words))
    else:
        fits = [len(number) for number in numbers] == [8]
    return date.toordinal() if fits else 0
