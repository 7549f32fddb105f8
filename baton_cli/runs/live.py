"""Runs a coroutine that talks to a live cluster."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop

from baton.workload.live.client import CountingClient
from baton_cli.connection import ConnectionSettings, client_errors

T = TypeVar("T")


def with_client(connection: ConnectionSettings, use: Callable[[CountingClient], Awaitable[T]]) -> T:
    key, tls = connection.read_api_key(), connection.tls_files()

    async def main() -> T:
        async with CountingClient(connection.scheduler, api_key=key, tls=tls) as client:
            return await use(client)

    with client_errors():
        return uvloop.run(main())
