"""Tables and JSON, in which other people's text stays text."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.cli.terminal import one_line
from baton.v1 import common_pb2, scheduler_pb2


def open_console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # so that a row stays one line
    return console


def as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    made = Table(box=None, padding=(0, 0, 0, 2))
    for header in headers:
        made.add_column(header, overflow="fold")
    for row in rows:
        made.add_row(*(c if isinstance(c, Text) else Text(one_line(str(c))) for c in row))
    return made


def in_cell(cell: str) -> str:
    return f" in cell {one_line(cell)}" if cell else ""


def no_workers(cell: str) -> Text:
    return Text(f"No worker has joined yet{in_cell(cell)}.")


def headline(model: scheduler_pb2.ModelState, cell: str) -> Text:
    summary = (
        f": {'ready' if model.ready else 'not ready'}, {model.running} running, "
        f"{model.waiting} waiting, {model.preemptions} preemptions, policy {model.policy}"
    ) + (f", {model.sessions:,} sessions" if model.sessions else "")
    return Text.assemble((one_line(model.name), "bold"), in_cell(cell), one_line(summary))


def role_of(worker: scheduler_pb2.WorkerState) -> str:
    return common_pb2.Role.Name(worker.role).removeprefix("ROLE_").lower()
