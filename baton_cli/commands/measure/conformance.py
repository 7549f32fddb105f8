import asyncio
import dataclasses
import signal
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import typer

from baton.cli.terminal import one_line
from baton.config.settings import Settings, option
from baton.conformance import Command, ConformanceSettings, Outcome, Result, Verdict, check
from baton_cli.views.output import print_json

_COLOURS = {Outcome.PASSED: "green", Outcome.FAILED: "red", Outcome.NOT_RUN: "yellow"}
_INDENT = " " * 16


@dataclass(frozen=True, kw_only=True)
class VerdictSettings(Settings):
    """How `conformance` prints what it found."""

    json: bool = option(False, "Print JSON.")


def run(
    settings: ConformanceSettings,
    output: VerdictSettings,
    command: Annotated[
        list[str] | None,
        typer.Argument(
            help="After --, a command that starts the worker. It gets BATON_SCHEDULER. "
            "Without one, start the worker yourself."
        ),
    ] = None,
) -> None:
    try:
        verdict = asyncio.run(_check(settings, command, (lambda _: None) if output.json else _show))
    except asyncio.CancelledError:
        raise typer.Exit(128 + signal.SIGTERM) from None
    if output.json:
        print_json({"conforms": verdict.conforms} | dataclasses.asdict(verdict))
    else:
        counts = [f"{n} {outcome}" for outcome in Outcome if (n := len(verdict.having(outcome)))]
        judged = "conforms" if verdict.conforms else "does not conform"
        print(f"\n{one_line(verdict.worker) or 'The worker'} {judged}: {', '.join(counts)}")
    if not verdict.conforms:
        raise typer.Exit(1)


async def _check(
    settings: ConformanceSettings, command: list[str] | None, show: Callable[[Result], None]
) -> Verdict:
    def announce(address: str) -> None:
        if not command:
            print(f"waiting for a worker at {address}", file=sys.stderr, flush=True)

    launcher = Command(command) if command else None
    task = asyncio.create_task(check(settings, launcher, on_listening=announce, on_result=show))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)  # to stop the child
    return await task


def _show(result: Result) -> None:
    label = typer.style(f"{result.outcome:<15}", fg=_COLOURS.get(result.outcome))
    failed = result.outcome is Outcome.FAILED
    words = result.statement if failed or not result.message else result.message
    typer.echo(f"{label} {result.rule}: {one_line(words)}")
    if failed:
        message = textwrap.fill(
            one_line(result.message), 100 - len(_INDENT), break_on_hyphens=False
        )
        lines = [message, *(f"| {one_line(line)}" for line in result.transcript)]
        typer.echo(textwrap.indent("\n".join(lines), _INDENT))
