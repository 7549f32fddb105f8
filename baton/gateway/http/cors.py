"""Lets pages from some origins call the API from a browser."""

from collections.abc import Collection

from aiohttp import web

from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.middleware import Middleware

_MAX_AGE_S = 600


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        """The origin "*" stands for all."""
        self._origins = {origin.lower().removesuffix("/") for origin in origins}

    def install(self, app: web.Application, middleware: Middleware) -> None:
        app.add_routes([web.options("/v1/{route:.*}", middleware.wrap(self._preflight))])
        if self._origins:
            app.on_response_prepare.append(self._add_headers)

    def _allows(self, origin: str) -> bool:
        return bool(origin) and _is_plain(origin) and not self._origins.isdisjoint(("*", origin))

    async def _preflight(self, context: RequestContext) -> web.Response:
        """It needs no key, since a browser sends none with it."""
        asked = context.request.headers
        if not self._allows(origin := asked.get("Origin", "")):
            message = f"the origin {shortened(origin)!r} is not allowed; add it with --cors-origin"
            raise ApiError(403, "origin_not_allowed", message)
        headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE"}
        headers["Access-Control-Max-Age"] = str(_MAX_AGE_S)
        # Each SDK has headers of its own, and "*" would not cover Authorization.
        if (names := asked.get("Access-Control-Request-Headers")) and _is_plain(names):
            headers["Access-Control-Allow-Headers"] = names
        if asked.get("Access-Control-Request-Private-Network") == "true":
            headers["Access-Control-Allow-Private-Network"] = "true"
        return web.Response(status=204, headers=context.headers() | headers)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if not request.path.startswith("/v1/"):  # under `baton up` this port has /metrics too
            return
        response.headers["Vary"] = "Origin"
        if self._allows(origin := request.headers.get("Origin", "")):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"


def _is_plain(value: str) -> bool:
    return value.isascii() and value.isprintable()
