"""Runs a coroutine that talks to a live cluster."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import typer
import uvloop

from baton.client import BatonError
from baton.workload.live.client import CountingClient
from baton_cli.connection import ConnectionSettings

T = TypeVar("T")


def with_client(connection: ConnectionSettings, use: Callable[[CountingClient], Awaitable[T]]) -> T:
    """The client's errors end the command with one line."""
    key, tls = connection.read_api_key(), connection.tls_files()

    async def main() -> T:
        async with CountingClient(connection.scheduler, api_key=key, tls=tls) as client:
            return await use(client)

    try:
        return uvloop.run(main())
    except BatonError as error:
        raise typer.TyperException(str(error)) from None
