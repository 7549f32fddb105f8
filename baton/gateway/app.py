"""Puts the gateway's parts together, starts them and stops them."""

import asyncio
import contextlib
import resource
import time
from collections.abc import AsyncIterator

from aiohttp import web

from baton.client import AsyncClient, BatonError
from baton.errors import StartupError
from baton.gateway.catalog import ModelCatalog
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.http.middleware import Middleware
from baton.gateway.http.probes import gateway_probes, proxied_probes
from baton.gateway.openai.routes import OpenAiApi
from baton.gateway.settings import ApiSettings, GatewaySettings
from baton.interpreter import BLOCKS_AN_HTTP_REQUEST, collect_only_garbage
from baton.net.http import serve_http
from baton.net.security import is_loopback
from baton.net.tls import Certificates, Tls
from baton.telemetry.tracing import Tracing

KEY_CHECK_S = 10.0

_GRACE_S = 2.0  # for cut-off answers to send their errors
_FLUSH_S = 3.0  # for spans
_OPEN_FILES = 65_536


@contextlib.asynccontextmanager
async def running(
    settings: GatewaySettings,
    api: ApiSettings,
    *,
    needs_keys: bool = False,
    scheduler_url: str | None = None,
) -> AsyncIterator[int]:
    """Serves inside the block, on the port that it gives. Raises StartupError and SettingError.

    With `needs_keys` the API is closed while the scheduler has no keys, as it is beyond loopback.
    `scheduler_url` is for a scheduler that shares this port: its probes are served, and whoever
    starts it has checked that it may listen here.
    """
    pair = Tls(cert=settings.https_cert, key=settings.https_key)
    https = Certificates(pair).for_https() if pair.cert else None
    exposed = not (settings.insecure or is_loopback(settings.host))
    async with contextlib.AsyncExitStack() as stack:
        tracing = Tracing("baton-gateway")
        stack.push_async_callback(asyncio.to_thread, tracing.close, _FLUSH_S)
        client = await stack.enter_async_context(_connect(settings, api))
        catalog, limiter = ModelCatalog(client, needs_keys or exposed), RequestLimiter(api)
        stack.callback(catalog.close)
        collecting = collect_only_garbage(limiter.count_open, BLOCKS_AN_HTTP_REQUEST)
        stack.callback(asyncio.create_task(collecting).cancel)
        middleware = Middleware(client, limiter, tracing)
        if scheduler_url:
            probes = await stack.enter_async_context(proxied_probes(scheduler_url))
        else:
            probes = gateway_probes(client, lambda: middleware.stopping)
            if exposed:
                await _check_exposure(settings, catalog)
        openai = OpenAiApi(api, client, catalog, limiter)
        stack.callback(openai.close)
        app = web.Application()
        app.add_routes([*probes, *openai.routes(middleware)])
        _allow_many_connections()
        address = (settings.host, settings.http_port)
        port, site = await stack.enter_async_context(
            serve_http(app, *address, https, grace_s=_GRACE_S, cancel_on_disconnect=True)
        )
        try:
            yield port
            middleware.stopping = True
            await site.stop()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(limiter.idle.wait(), settings.drain_timeout_s)
        finally:
            middleware.closed = True
            await client.close()


def _connect(settings: GatewaySettings, api: ApiSettings) -> AsyncClient:
    try:
        return AsyncClient(
            settings.scheduler, tls=settings.tls_files(), resume_timeout_s=api.resume_timeout_s
        )
    except BatonError as error:
        raise StartupError(error.message) from None


async def _check_exposure(settings: GatewaySettings, catalog: ModelCatalog) -> None:
    """A gateway has no keys of its own, so the scheduler's are its credentials."""
    deadline_s = time.monotonic() + KEY_CHECK_S
    while (has_keys := await catalog.scheduler_has_keys()) is None:
        if time.monotonic() > deadline_s:
            break
        await asyncio.sleep(0.1)
    if not has_keys:
        cause = "does not answer" if has_keys is None else "has none"
        raise StartupError(
            f"cannot listen on {settings.host!r}, which is not loopback, unless the scheduler has "
            f"keys, and {settings.scheduler} {cause}: change --host, or pass --insecure"
        )


def _allow_many_connections() -> None:
    """Each open request takes one, and the usual limit on open files is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
