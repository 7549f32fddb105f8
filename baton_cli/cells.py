"""Asks several cells the same thing at once, for the commands that take `--cell`."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import typer
from rich.text import Text

from baton.cli.flags import Origin
from baton.cli.terminal import one_line
from baton.client import BatonError
from baton.config.settings import SettingError, option
from baton.net.channels import check_cells
from baton_cli.connection import ConnectionSettings, OperatorClient, client_errors

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class CellsSettings(ConnectionSettings):
    """Which scheduler to call, or which cells."""

    cell: tuple[str, ...] = option(
        (), "HOST:PORT of a cell's scheduler, in place of --scheduler. Repeat it for each cell."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_cells(self.cell)


def cells_in_force(cells: tuple[str, ...], origin: Origin) -> tuple[str, ...]:
    """Empty if `scheduler` outranks them: a flag beats a variable, and a variable the file."""
    if origin.given["cell"] and origin.given["scheduler"]:
        raise SettingError("give either --cell or --scheduler")

    def rank(name: str) -> tuple[bool, bool]:
        return bool(origin.given[name]), name not in origin.from_file()

    return cells if rank("cell") >= rank("scheduler") else ()


@dataclass
class Answers(Generic[T]):
    """Each cell's last answer, and its last error if that is newer. `--scheduler` is cell ""."""

    values: dict[str, T]
    errors: dict[str, BatonError]

    def as_json(self, convert: Callable[[T], dict[str, Any]]) -> dict[str, Any]:
        if "" in self.values:
            return convert(self.values[""])
        answered = [{"cell": cell} | convert(value) for cell, value in self.values.items()]
        failed = [{"cell": cell, "error": str(error)} for cell, error in self.errors.items()]
        return {"cells": answered + failed}

    def complaints(self) -> Iterator[Text]:
        for cell, error in self.errors.items():
            what = "is out of date" if cell in self.values else "is left out"
            subject = f"Cell {cell} {what}" if cell else "Out of date"
            yield Text(one_line(f"{subject}: {error}"), "bold red")


class Poller(Generic[T]):
    """Each cell has its own thread, so one that is slow holds no other up."""

    def __init__(
        self,
        clients: dict[str, OperatorClient],
        threads: ThreadPoolExecutor,
        ask: Callable[[OperatorClient], T],
    ) -> None:
        self._clients, self._threads, self._ask = clients, threads, ask
        self._calls: dict[str, Future[T]] = {}
        self._values: dict[str, T] = {}
        self._errors: dict[str, BatonError] = {}

    def poll(self, wait_s: float | None = None) -> Answers[T]:
        """A call that takes longer than `wait_s` is left for a later poll."""
        idle = self._clients.keys() - self._calls.keys()
        started = {cell: self._threads.submit(self._ask, self._clients[cell]) for cell in idle}
        self._calls |= started
        wait(started.values(), wait_s)
        for cell in [cell for cell, call in self._calls.items() if call.done()]:
            try:
                self._values[cell] = self._calls.pop(cell).result()
                self._errors.pop(cell, None)
            except BatonError as error:
                self._errors[cell] = error
        return Answers(self._in_order(self._values), self._in_order(self._errors))

    def poll_all(self) -> Answers[T]:
        """Waits for every cell, and ends the command if none has an answer."""
        answers = self.poll()
        if answers.values:
            return answers
        if "" in answers.errors:
            raise answers.errors[""]
        causes = (f"cell {cell}: {error}" for cell, error in answers.errors.items())
        raise typer.TyperException("; ".join(causes))

    def _in_order(self, by_cell: dict[str, Any]) -> dict[str, Any]:
        return {cell: by_cell[cell] for cell in self._clients if cell in by_cell}


@contextlib.contextmanager
def polling(
    settings: CellsSettings, origin: Origin, ask: Callable[[OperatorClient], T]
) -> Iterator[Poller[T]]:
    cells = cells_in_force(settings.cell, origin) or ("",)
    key, tls = settings.read_api_key(), settings.tls_files()
    # The clients close first, which ends the calls that the threads are waiting for.
    with (
        client_errors(),
        ThreadPoolExecutor(len(cells)) as threads,
        contextlib.ExitStack() as stack,
    ):
        clients = {
            cell: stack.enter_context(
                OperatorClient(cell or settings.scheduler, api_key=key, tls=tls)
            )
            for cell in cells
        }
        yield Poller(clients, threads, ask)
