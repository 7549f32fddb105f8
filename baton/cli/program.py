"""Runs a command as a program, so that a user's mistake ends it with one line."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import typer

from baton.cli.flags import with_flags
from baton.cli.terminal import ERROR_PREFIX, one_line
from baton.config.settings import SettingError
from baton.errors import StartupError


def new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,  # they print local variables, and so prompts and keys
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def run_app(build: Callable[[], typer.Typer], arguments: Sequence[str], name: str) -> NoReturn:
    """`build` may import what the app needs, since gRPC's environment is set before it runs."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it logs each connection that closes
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an answer may not fit the locale's encoding
    try:
        status = build()(list(arguments), prog_name=name, standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except SettingError as error:
        _fail(str(error), 2)
    except StartupError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:  # while a command is being imported
        status = 130
    sys.exit(status)


def run_command(run: Callable[..., None], name: str) -> NoReturn:
    """A program that is one command. See `baton.cli.flags` for the parameters of `run`."""
    app = new_app()
    app.command(help=run.__doc__, context_settings=app.info.context_settings)(with_flags(run))
    run_app(lambda: app, sys.argv[1:], name)


def _fail(message: str, status: int) -> NoReturn:
    print(ERROR_PREFIX + one_line(message), file=sys.stderr)
    sys.exit(status)
