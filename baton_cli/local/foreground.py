"""Running a local cluster from a terminal: its signals, its log and its progress."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from baton.cli.terminal import printable
from baton_cli.local.cluster import LocalCluster


def run_until_signal(main: Coroutine[Any, Any, None]) -> bool:
    """Runs `main`, and cancels it on each signal to stop. Returns whether it ran to its end."""

    async def guarded() -> bool:
        task = asyncio.create_task(main)
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task
        return not task.cancelled()

    return asyncio.run(guarded())


def print_line(console: Console, line: str, style: str = "") -> None:
    """Prints text as it is. A closed terminal or pipe must not get in the way of stopping."""
    with contextlib.suppress(OSError):
        if console.is_terminal:
            console.print(Text(printable(line), style), soft_wrap=True)
        else:
            print(printable(line), file=console.file, flush=True)


async def start_with_progress(cluster: LocalCluster, console: Console) -> None:
    """Waits until the cluster is ready. A terminal shows what each child is doing meanwhile."""
    if not console.is_terminal:
        await cluster.wait_ready()
        return
    spinner = Spinner("dots", style="cyan")

    def render() -> Table:
        table = Table.grid(padding=(0, 1))
        for child in cluster.children:
            status = Text(child.status, "dim", no_wrap=True, overflow="ellipsis")
            table.add_row(spinner, Text(child.name), status)
        return table

    with Live(console=console, get_renderable=render, refresh_per_second=8, transient=True):
        await cluster.wait_ready()
