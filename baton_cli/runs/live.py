"""Runs a coroutine that talks to a live cluster."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import typer
import uvloop

from baton.client import AsyncClient, BatonError
from baton_cli.connection import ConnectionSettings

T = TypeVar("T")

_RESUME_TIMEOUT_S = 10.0


def with_client(connection: ConnectionSettings, use: Callable[[AsyncClient], Awaitable[T]]) -> T:
    """The client's errors end the command with one line."""

    async def main() -> T:
        # Answers are read as they come, so read credit would only add messages.
        async with AsyncClient(
            connection.scheduler,
            api_key=connection.api_key,
            credit_tokens=0,
            resume_timeout_s=_RESUME_TIMEOUT_S,
        ) as client:
            return await use(client)

    try:
        return uvloop.run(main())
    except BatonError as error:
        raise typer.TyperException(str(error)) from None
