"""Puts the gateway's parts together, starts them and stops them."""

import asyncio
import contextlib
import math
import resource
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from functools import partial
from typing import Any

from aiohttp import web

from baton.client import AsyncClient, BatonError
from baton.errors import StartupError
from baton.gateway.anthropic.routes import routes as anthropic_routes
from baton.gateway.anthropic.routes import sharing_models
from baton.gateway.batches.resources import Endpoint, Resources
from baton.gateway.batches.routes import BatchesApi
from baton.gateway.batches.runner import BatchRunner
from baton.gateway.cells.cell import Cell, ask_each
from baton.gateway.cells.failover import Failover
from baton.gateway.cells.pool import CellPool
from baton.gateway.cells.reloading import follow
from baton.gateway.cells.router import Router
from baton.gateway.files.routes import FilesApi
from baton.gateway.http.cors import Cors
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.http.middleware import Middleware
from baton.gateway.http.probes import gateway_probes, proxied_probes
from baton.gateway.openai.routes import APIS
from baton.gateway.openai.routes import routes as openai_routes
from baton.gateway.pipeline.service import Pipeline
from baton.gateway.responses.routes import ResponsesApi, answering_api
from baton.gateway.settings import NO_DATABASE, ApiSettings, CellSource, GatewaySettings
from baton.gateway.storage.database import Database
from baton.gateway.storage.files import FileStore
from baton.gateway.storage.location import find_backend
from baton.gateway.storage.responses import ResponseStore
from baton.gateway.storage.sweeper import Sweeper
from baton.gateway.usage.collector import Collector
from baton.gateway.usage.routes import routes as usage_routes
from baton.gateway.usage.store import sweep_parts
from baton.interpreter import BLOCKS_AN_HTTP_REQUEST, collect_only_garbage
from baton.net.http import serve_http
from baton.net.security import is_loopback
from baton.net.tls import Certificates, Tls
from baton.telemetry.tracing import Tracing

KEY_CHECK_S = 10.0

_GRACE_S = 2.0  # for cut-off answers to send their errors
_FLUSH_S = 3.0  # for spans
_OPEN_FILES = 65_536
_APIS = (
    anthropic_routes,
    sharing_models(openai_routes),  # the last, since it takes whatever is left
)


@contextlib.asynccontextmanager
async def running(
    settings: GatewaySettings,
    api: ApiSettings,
    *,
    needs_keys: bool = False,
    scheduler_url: str | None = None,
    source: CellSource | None = None,
    reload: asyncio.Event | None = None,
    known_as: Sequence[str] = (),
) -> AsyncIterator[int]:
    """Serves inside the block, on the port that it gives. Raises StartupError and SettingError.

    With `needs_keys` the API uses no scheduler that has no keys, as beyond loopback.
    `scheduler_url` is for a scheduler that shares this port: its probes are served, and whoever
    starts it has checked that it may listen here. The cells follow `source`, and `reload` has it
    read at once. The default database is named for `known_as`, or else for the cells.
    """
    pair = Tls(cert=settings.https_cert, key=settings.https_key)
    https = Certificates(pair).for_https() if pair.cert else None
    exposed = not (settings.insecure or is_loopback(settings.host))
    async with contextlib.AsyncExitStack() as stack:
        tracing = Tracing("baton-gateway")
        stack.push_async_callback(asyncio.to_thread, tracing.close, _FLUSH_S)
        pool = CellPool(settings.addresses, partial(_connect, settings, api, needs_keys or exposed))
        stack.push_async_callback(pool.close)
        database = Database(find_backend(api.database, known_as or settings.addresses))
        stack.push_async_callback(database.close)
        failover, limiter = Failover(pool), RequestLimiter(api)
        collecting = collect_only_garbage(limiter.count_open, BLOCKS_AN_HTTP_REQUEST)
        jobs = [collecting, failover.run(), pool.keep_probing()]
        if source:
            jobs.append(follow(source, reload or asyncio.Event(), pool.update))
        _start(stack, *jobs)
        middleware = Middleware(limiter, tracing)
        if scheduler_url:
            probes = await stack.enter_async_context(proxied_probes(scheduler_url))
        else:
            probes = gateway_probes(pool.is_ready, lambda: middleware.stopping)
            if exposed:
                await _check_exposure(settings, pool)
        pipeline = Pipeline(api, Router(pool, failover), limiter)
        stack.callback(pipeline.close)
        app = web.Application()
        app.add_routes(probes)
        Cors(api.cors_origin).install(app, middleware)
        collector = _start_collector(stack, settings, api, database, pool)
        app.add_routes(usage_routes(collector, database, pipeline, middleware))
        background = await stack.enter_async_context(contextlib.AsyncExitStack())
        app.add_routes(_start_stored_apis(background, api, database, pool, pipeline, middleware))
        for routes in _APIS:
            app.add_routes(routes(pipeline, middleware))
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
                async with asyncio.timeout(settings.drain_timeout_s):
                    await limiter.idle.wait()
        finally:
            middleware.closed = True
            await background.aclose()  # while the cells can still be called
            await pool.close()


def _start_stored_apis(
    stack: contextlib.AsyncExitStack,
    api: ApiSettings,
    database: Database,
    pool: CellPool,
    pipeline: Pipeline,
    middleware: Middleware,
) -> list[web.RouteDef]:
    """Starts the background work of the APIs that need the database, and returns their routes."""
    files, responses = FileStore(database, api), ResponseStore(database, api)
    endpoints = {each.path: Endpoint(each, id_prefix) for id_prefix, each in APIS.items()}
    endpoints["/v1/responses"] = Endpoint(answering_api(responses), "resp_")
    resources = Resources(api, database, files, pool, pipeline, middleware, endpoints)
    batches = BatchRunner(resources)
    batches.start()
    stack.push_async_callback(batches.close)
    sweep_usage = partial(database.write, sweep_parts)
    sweeper = Sweeper(database, [files.sweep, responses.sweep, batches.sweep, sweep_usage])
    _start(stack, database.watch(), sweeper.run())
    return [
        *BatchesApi(resources, batches).routes(middleware),
        *FilesApi(pipeline, files, sweeper, api).routes(middleware),
        *ResponsesApi(pipeline, responses, sweeper).routes(middleware),
    ]


def _start_collector(
    stack: contextlib.AsyncExitStack,
    settings: GatewaySettings,
    api: ApiSettings,
    database: Database,
    pool: CellPool,
) -> Collector:
    def addresses() -> list[str]:
        return [cell.address for cell in (*pool.cells, *pool.draining)]

    collector = Collector(addresses, settings.tls_files(), settings.usage_key_reader(), database)
    if api.database != NO_DATABASE:
        collector.start()
        stack.push_async_callback(collector.stop)
    return collector


def _start(stack: contextlib.AsyncExitStack, *jobs: Coroutine[Any, Any, None]) -> None:
    for job in jobs:
        stack.callback(asyncio.create_task(job).cancel)


def _connect(settings: GatewaySettings, api: ApiSettings, needs_keys: bool, address: str) -> Cell:
    try:
        tls = settings.tls_files()
        client = AsyncClient(address, tls=tls, resume_timeout_s=api.resume_timeout_s)
    except BatonError as error:
        raise StartupError(error.message) from None
    return Cell(client, needs_keys, api.urgency)


async def _check_exposure(settings: GatewaySettings, pool: CellPool) -> None:
    """A gateway has no keys of its own, so the schedulers' are its credentials."""
    has_keys: dict[str, bool | None] = dict.fromkeys(settings.addresses)

    async def look(cell: Cell) -> bool:
        has_keys[cell.address] = await cell.catalog.scheduler_has_keys()
        return bool(has_keys[cell.address])

    deadline_s = time.monotonic() + KEY_CHECK_S
    while not (await ask_each(pool.cells, look, 0, math.inf)).agreed:
        if None not in has_keys.values() or time.monotonic() > deadline_s:
            causes = (
                f"{address} {'does not answer' if found is None else 'has none'}"
                for address, found in has_keys.items()
            )
            raise StartupError(
                f"cannot listen on {settings.host!r}, which is not loopback, unless a scheduler "
                f"has keys, and {', '.join(causes)}: change --host, or pass --insecure"
            )
        await asyncio.sleep(0.1)


def _allow_many_connections() -> None:
    """Each open request takes one, and the usual limit on open files is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
