"""What the commands that call a scheduler share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import grpc
import typer

from baton.client import BatonError, Client
from baton.client.calls import DEFAULT_ADDRESS, call_error
from baton.config.settings import option
from baton.net.channels import check_address
from baton.net.keys import read_key, secret_option
from baton.net.security import TlsSettings
from baton.v1.insight_pb2_grpc import InsightServiceStub

Request = TypeVar("Request")
Response = TypeVar("Response")

CALL_TIMEOUT_S = 30.0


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


class OperatorClient(Client):
    """It also calls the InsightService, which only commands use."""

    @property
    def insight(self) -> InsightServiceStub:
        return InsightServiceStub(self._channel)

    def call(
        self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        """Raises BatonError."""
        try:
            return method(request, timeout=CALL_TIMEOUT_S, metadata=self._metadata)
        except grpc.RpcError as error:
            raise call_error(error, self.address, self._certificates) from None


@contextlib.contextmanager
def client_errors() -> Iterator[None]:
    """Ends the command with one line if a client fails."""
    try:
        yield
    except BatonError as error:
        hint = f" (retry in {error.retry_after_s:g} s)" if error.retry_after_s else ""
        raise typer.TyperException(f"{error}{hint}") from None


@contextlib.contextmanager
def connect(settings: ConnectionSettings) -> Iterator[OperatorClient]:
    key, tls = settings.read_api_key(), settings.tls_files()
    with client_errors(), OperatorClient(settings.scheduler, api_key=key, tls=tls) as client:
        yield client
