"""Tells an error that costs one sequence from one that costs the worker."""

import logging
import traceback
from typing import NamedTuple

from baton.errors import StartupError
from baton.worker.engine import Engine, InvalidRequest, SequenceError

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    """As in `Update`."""

    error: str
    invalid: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(describe_error(error), isinstance(error, InvalidRequest))


def describe_error(error: Exception) -> str:
    """The cause to report. An unknown exception's text is left out: it could quote a prompt."""
    if isinstance(error, SequenceError):
        return str(error)
    name = type(error).__name__
    log.warning("the engine raised %s\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return f"the engine raised {name}"


def require_device(engine: Engine) -> None:
    try:
        engine.check_device()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(f"the device no longer works ({cause}); restart the worker") from error
