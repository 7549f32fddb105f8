"""The calls that only these views make."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import grpc
import typer

from baton.client import BatonError, calls
from baton.net.channels import open_blocking_channel
from baton.v1.insight_pb2_grpc import InsightServiceStub
from baton.v1.scheduler_pb2_grpc import SchedulerServiceStub
from baton_cli.connection import ConnectionSettings

Request = TypeVar("Request")
Response = TypeVar("Response")

_TIMEOUT_S = 30.0


class Operator:
    def __init__(self, settings: ConnectionSettings) -> None:
        self._address = settings.scheduler
        self._metadata = calls.key_metadata(settings.read_api_key())
        self._certificates = calls.load_certificates(settings.tls_files())
        self.channel = open_blocking_channel(self._address, self._certificates, calls.OPTIONS)
        self.insight = InsightServiceStub(self.channel)
        self.scheduler = SchedulerServiceStub(self.channel)

    def call(
        self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        """Raises BatonError."""
        try:
            return method(request, timeout=_TIMEOUT_S, metadata=self._metadata)
        except grpc.RpcError as error:
            raise calls.call_error(error, self._address, self._certificates) from None


@contextlib.contextmanager
def operate(settings: ConnectionSettings) -> Iterator[Operator]:
    """Its errors end the command with one line."""
    try:
        operator = Operator(settings)
        with operator.channel:
            yield operator
    except BatonError as error:
        raise typer.TyperException(str(error)) from None
