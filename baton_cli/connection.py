"""What the commands that call a scheduler share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import typer

from baton.client import BatonError, Client
from baton.client.calls import DEFAULT_ADDRESS
from baton.settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings(Settings):
    """Which scheduler to call."""

    scheduler: str = option(DEFAULT_ADDRESS, "HOST:PORT of the scheduler.")
    api_key: str | None = option(None, "The key to present, if the scheduler asks for one.")


@contextlib.contextmanager
def connect(settings: ConnectionSettings) -> Iterator[Client]:
    """A client whose errors end the command with one line."""
    try:
        with Client(settings.scheduler, api_key=settings.api_key) as client:
            yield client
    except BatonError as error:
        hint = f" (retry in {error.retry_after_s:g} s)" if error.retry_after_s else ""
        raise typer.TyperException(f"{error}{hint}") from None
