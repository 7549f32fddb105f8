"""What the commands that call a scheduler share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import typer

from baton.client import BatonError, Client
from baton.client.calls import DEFAULT_ADDRESS
from baton.config.settings import option
from baton.net.channels import check_address
from baton.net.keys import read_key, secret_option
from baton.net.security import TlsSettings


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings(TlsSettings):
    """Which scheduler to call."""

    scheduler: str = option(DEFAULT_ADDRESS, "HOST:PORT of the scheduler.")
    api_key: str | None = secret_option("The key to present, if the scheduler asks for one.")
    api_key_file: Path | None = option(None, "A file that holds that key.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_address(self.scheduler, "--scheduler")

    def read_api_key(self) -> str | None:
        return read_key(self.api_key or None, self.api_key_file, "--api-key")


@contextlib.contextmanager
def connect(settings: ConnectionSettings) -> Iterator[Client]:
    """A client whose errors end the command with one line."""
    key, tls = settings.read_api_key(), settings.tls_files()
    try:
        with Client(settings.scheduler, api_key=key, tls=tls) as client:
            yield client
    except BatonError as error:
        hint = f" (retry in {error.retry_after_s:g} s)" if error.retry_after_s else ""
        raise typer.TyperException(f"{error}{hint}") from None
