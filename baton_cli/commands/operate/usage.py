import asyncio
import csv
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

from baton.config.settings import SettingError, Settings, option
from baton_cli.batches.client import GatewayConnectionSettings, connect
from baton_cli.runs.progress import note
from baton_cli.views.output import open_console, print_json, table

_KEYS = ("day", "tenant", "model")
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
_DAYS_AGO = {"today": 0, "yesterday": 1}
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_VALUE = re.compile(rf"(?i)(true|false)\s*|({_MONTHS})[a-z]*[-\s./]*\d[-\d\s.,/]*")

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class UsageSettings(Settings):
    """What `usage` shows."""

    since: str | None = option(None, "The first day, in UTC: YYYY-MM-DD, today or yesterday.")
    until: str | None = option(None, "The last day, likewise.")
    only_model: str | None = option(None, "Show only this model.")
    by: str = option("day,tenant,model", "What has rows of its own. The rest is added up.")
    csv: bool = option(False, "Print CSV.")
    json: bool = option(False, "Print JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.csv and self.json:
            raise SettingError("give --csv or --json, not both")
        if not set(self.keys) <= set(_KEYS):
            raise SettingError("--by must be any of day, tenant and model, with commas between")

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(word.strip() for word in self.by.split(",")))


def run(connection: GatewayConnectionSettings, settings: UsageSettings) -> None:
    since, until = _day(settings.since, "--since"), _day(settings.until, "--until")
    if since and until and since > until:
        raise SettingError(f"--since is {since}, which is after --until, {until}")
    filters = {"since": since, "until": until}
    filters |= {"tenant": connection.tenant, "model": settings.only_model}
    query = {name: value for name, value in filters.items() if value is not None}
    found, warnings = asyncio.run(_fetch(connection, query))
    rows, total = _grouped(found, settings.keys), _sum(found)
    if settings.json:
        print_json({"usage": rows, "total": total, "warnings": warnings})
    elif settings.csv:
        _print_csv(settings.keys, rows)
    else:
        _print_table(settings.keys, rows, total)
    for warning in warnings:
        note(f"warning: {warning}")


def _day(given: str | None, flag: str) -> str | None:
    if given is None:
        return None
    if given in _DAYS_AGO:
        return (datetime.now(UTC).date() - timedelta(days=_DAYS_AGO[given])).isoformat()
    try:
        return date.fromisoformat(given).isoformat()
    except ValueError:
        raise SettingError(f"{flag} must be today, yesterday or a date like 2026-01-31") from None


async def _fetch(
    connection: GatewayConnectionSettings, query: dict[str, str]
) -> tuple[list[Row], list[str]]:
    async with connect(connection) as client:
        page = await client.call("GET", "usage", params=query)
        rows, warnings = page["data"], page["warnings"]
        while page["has_more"]:
            page = await client.call("GET", "usage", params=query | {"page": page["next_page"]})
            rows += page["data"]
    return rows, warnings


def _sum(rows: Sequence[Row]) -> Row:
    return {name: sum(row[name] for row in rows) for name in _COUNTS}


def _grouped(rows: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[name] for name in keys), []).append(row)
    return [dict(zip(keys, key, strict=True)) | _sum(groups[key]) for key in sorted(groups)]


def _print_table(keys: Sequence[str], rows: Sequence[Row], total: Row) -> None:
    if not rows:
        print("There is no usage to show.")
        return
    names = [[row[key] or "(none)" for key in keys] for row in rows]
    counts = [[f"{row[name]:,}" for name in _COUNTS] for row in rows]
    headers = [*keys, *(name.replace("_", " ") for name in _COUNTS)]
    made = table(headers, map(list.__add__, names, counts))
    made.show_footer, made.columns[0].footer = len(rows) > 1, "total"
    for column, name in zip(made.columns[len(keys) :], _COUNTS, strict=True):
        column.justify, column.footer = "right", f"{total[name]:,}"
    open_console().print(made)


def _print_csv(keys: Sequence[str], rows: Sequence[Row]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow([*keys, *_COUNTS])
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        names = (row[key] if key == "day" else _as_text(row[key]) for key in keys)
        writer.writerow([*names, *(row[name] for name in _COUNTS)])


def _as_text(name: str) -> str:
    """A spreadsheet takes `=1+1` for a formula and `007` for a number, even in quotes.

    One that splits at semicolons sees no quotes inside a line, and starts a cell at each.
    """
    return ";".join(each if _is_plain(each) else f"'{each}" for each in name.split(";"))


def _is_plain(text: str) -> bool:
    return not text or (text[0].isalpha() and not _VALUE.fullmatch(text))
