"""Where a run's result goes: the terminal, and the files that were asked for."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from baton.cli.terminal import one_line
from baton.config.settings import SettingError, Settings, option
from baton.errors import StartupError
from baton.workload import tables
from baton.workload.report import render_report
from baton.workload.results import Result, as_json, record_lines
from baton_cli.runs.progress import note
from baton_cli.views.output import open_console

Paths = Mapping[str, Path | None]  # by flag


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    """What to show of a run."""

    records: Path | None = option(None, "Write a JSON line for each request to this file.")
    report: Path | None = option(None, "Write a report, as one HTML page, to this file.")
    json: bool = option(False, "Print JSON.")
    by_tenant: bool = option(False, "Make each tenant of a priority a class of its own.")

    @property
    def paths(self) -> Paths:
        return {"--records": self.records, "--report": self.report}


def check_paths(outputs: Paths, inputs: Paths) -> None:
    """Fails before a long run, and not after it."""
    taken = {flag: path.expanduser() for flag, path in inputs.items() if path}
    for flag, given in outputs.items():
        if given is None:
            continue
        path = given.expanduser()
        for other_flag, other in taken.items():
            if _same_file(path, other):
                raise SettingError(f"{flag} would overwrite the file of {other_flag}; name another")
        if cause := _why_unwritable(path):
            raise SettingError(f"{flag} {str(given)!r} cannot be written: {cause}")
        taken[flag] = path


def publish(result: Result, settings: OutputSettings) -> None:
    """The figures go out even if a file cannot be written."""
    try:
        if settings.records:
            _write(settings.records, record_lines(result))
        if settings.report:
            _write(settings.report, [render_report(result)])
    finally:
        if settings.json:
            print(as_json(result))
            for problem in tables.problems(result):
                note(problem)
        else:
            _print(result)


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other) and one.is_file()
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _why_unwritable(path: Path) -> str:
    try:
        if path.is_dir():
            return "it is a folder"
        if not path.parent.is_dir():
            return f"there is no folder {str(path.parent)!r}"
        return "" if os.access(path if path.exists() else path.parent, os.W_OK) else "no permission"
    except OSError as error:
        return str(error.strerror)


def _write(path: Path, pieces: Iterable[str]) -> None:
    try:
        with path.expanduser().open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(pieces)
    except OSError as error:
        raise StartupError(f"cannot write {str(path)!r}: {error.strerror}") from None
    note(f"Wrote {path}")


def _print(result: Result) -> None:
    console = open_console()

    def say(line: str, style: str) -> None:
        console.print(Text(one_line(line), style), soft_wrap=True)

    say("Simulated run" if result.simulated else "Live run", "bold")
    console.print(_pairs(result.setup))
    contents = [tables.class_table(result.summary)]
    if result.summary.tiers:
        contents.append(tables.tier_table(result.summary))
    if len(result.policies) > 1:
        contents.append(tables.policy_table(result))
    for content in contents:
        for part in _parts(content, console.width):
            console.print("", _table(part))
    console.print("", _pairs(tables.totals(result.summary)))
    for lines, style in ((tables.findings(result), "bold"), (tables.problems(result), "yellow")):
        if lines:
            console.print()
        for line in lines:
            say(line, style)


def _pairs(pairs: Mapping[str, str]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in pairs.items():
        grid.add_row(name, Text(one_line(value)))
    return grid


def _parts(content: tables.Table, width: int) -> Iterator[tables.Table]:
    """Cuts a table that is too wide into several, each of which repeats its first column."""
    columns = list(zip(content.headers, *content.rows, strict=True))
    widths = [2 + max(len(line) for c in column for line in c.split("\n")) for column in columns]
    parts = [[0, 1]]
    for place in range(2, len(columns)):
        if sum(widths[kept] for kept in (*parts[-1], place)) > width:
            parts.append([0])
        parts[-1].append(place)
    for places in parts:
        headers, *rows = ([row[p] for p in places] for row in (content.headers, *content.rows))
        yield tables.Table(headers, rows)


def _table(content: tables.Table) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, header in enumerate(content.headers):
        table.add_column(header, justify="right" if place else "left", overflow="fold")
    for row in content.rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    return table
