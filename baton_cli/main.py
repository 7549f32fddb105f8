"""The entry point."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from baton.errors import StartupError
from baton.settings import SettingError
from baton_cli import commands, flags
from baton_cli.terminal import ERROR_PREFIX, one_line


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs each connection that closes
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an answer may not fit the locale's encoding
    try:
        status = _app(arguments)(arguments, prog_name="baton", standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except SettingError as error:
        _fail(str(error), 2)
    except StartupError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:  # while a command is being imported
        status = 130
    sys.exit(status)


def _app(arguments: list[str]) -> typer.Typer:
    """Imports only the command that is asked for."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,  # they print local variables, and so prompts and keys
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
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


def _fail(message: str, status: int) -> NoReturn:
    print(ERROR_PREFIX + one_line(message), file=sys.stderr)
    sys.exit(status)
