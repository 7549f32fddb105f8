"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from baton.cli.terminal import one_line

_LOG_EVERY_S = 10.0


def note(line: str) -> None:
    print(one_line(line), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the count that is done."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _logger(label, total)
        return
    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(one_line(label), total=total)
        yield lambda done: bar.update(task, completed=done)


def _logger(label: str, total: int) -> Callable[[int], None]:
    due_s = time.monotonic() + _LOG_EVERY_S

    def log(done: int) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + _LOG_EVERY_S
            note(f"{label}: {done:,} of {total:,}")

    return log
