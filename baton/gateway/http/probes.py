"""Health and readiness: a gateway's own, or under `baton up` the scheduler's."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
from aiohttp import web

from baton.net.http import healthz, readiness

_TIMEOUT_S = 10.0
_PROXIED_HEADERS = ("Accept", "Authorization")


def gateway_probes(
    is_ready: Callable[[], Awaitable[bool]], stopping: Callable[[], bool]
) -> list[web.RouteDef]:
    async def readyz(_: web.Request) -> web.Response:
        return readiness(not stopping() and await is_ready())

    # Benchmark tools and routers look for /health, which is vLLM's name for it.
    return [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/health", readyz)]


@contextlib.asynccontextmanager
async def proxied_probes(url: str) -> AsyncIterator[list[web.RouteDef]]:
    """Routes that pass the probes on to the HTTP port of a scheduler on this machine."""

    async def proxy(request: web.Request) -> web.Response:
        path = "/readyz" if request.path == "/health" else request.path
        headers = {name: value for name in _PROXIED_HEADERS if (value := request.headers.get(name))}
        try:
            # Its certificate is this port's own, and need not name the address that is dialled.
            async with session.get(url + path, headers=headers, ssl=False) as reply:
                kind = {"Content-Type": reply.headers.get("Content-Type", "text/plain")}
                return web.Response(status=reply.status, body=await reply.read(), headers=kind)
        except (aiohttp.ClientError, TimeoutError):
            return web.Response(status=503, text="the scheduler does not answer\n")

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
        yield [web.get(path, proxy) for path in ("/healthz", "/readyz", "/health", "/metrics")]
