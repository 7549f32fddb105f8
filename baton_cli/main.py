"""The entry point."""

import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from baton.cli import flags
from baton.cli.program import new_app, run_app
from baton_cli import commands


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    run_app(lambda: _app(words), words, "baton")


def _app(arguments: list[str]) -> typer.Typer:
    """Imports only the command that is asked for."""
    app = new_app()
    app.callback()(_root)
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    for name, summary in commands.SUMMARIES.items():
        run = flags.with_flags(commands.load(name)) if name == chosen else lambda: None
        app.command(name, help=summary, short_help=summary)(run)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"baton {version('baton-scheduler')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """A standalone gRPC scheduler for LLM inference.

    Every flag can also come from a BATON_* variable or from the YAML file given by --config.
    """
