"""Serves an aiohttp application on a command's --http-port."""

import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton.net.listening import listen

log = logging.getLogger(__name__)

_BACKLOG = 4096


class HttpServer(NamedTuple):
    port: int
    site: web.SockSite  # stopping it refuses new connections, and leaves the open ones


@asynccontextmanager
async def serve_http(
    app: web.Application,
    host: str,
    port: int,
    https: ssl.SSLContext | None,
    *,
    grace_s: float,
    cancel_on_disconnect: bool = False,
) -> AsyncIterator[HttpServer]:
    """Serves inside the block. Open requests then have `grace_s` to end. Raises StartupError."""
    runner = web.AppRunner(
        app,
        handler_cancellation=cancel_on_disconnect,
        logger=log,
        access_log=None,
        shutdown_timeout=grace_s,
    )
    await runner.setup()
    try:
        listener = listen(host, port, "--http-port")
        site = web.SockSite(runner, listener, ssl_context=https, backlog=_BACKLOG)
        await site.start()
        yield HttpServer(listener.getsockname()[1], site)
    finally:
        await runner.cleanup()


async def healthz(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


def readiness(ready: bool) -> web.Response:
    """The reply to /readyz."""
    return web.Response(text="ready\n") if ready else web.Response(status=503, text="not ready\n")


def _is_server_fault(record: logging.LogRecord) -> bool:
    """What is not HTTP gets a 400. Its traceback would quote it, and so perhaps a key."""
    faults = (HttpProcessingError, web.RequestPayloadError)
    return not (record.exc_info and isinstance(record.exc_info[1], faults))


log.addFilter(_is_server_fault)
