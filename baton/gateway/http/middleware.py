"""What every request of the API goes through: its limits, its errors and its end."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from baton.client import BatonError
from baton.gateway.http.context import BaseContext, RequestContext
from baton.gateway.http.dialect import Dialect
from baton.gateway.http.errors import ApiError, from_baton
from baton.gateway.http.limits import RequestLimiter
from baton.telemetry.tracing import Tracing

log = logging.getLogger(__name__)

C = TypeVar("C", bound=BaseContext)

Route = Callable[[RequestContext], Awaitable[web.StreamResponse]]

_OPENAI = Dialect()


class Middleware:
    def __init__(self, limiter: RequestLimiter, tracing: Tracing) -> None:
        self.stopping = False  # callers are asked to go elsewhere
        self.closed = False  # the answers that were still open have been cut off
        self._limiter = limiter
        self._tracing = tracing

    def wrap(self, route: Route, dialect: Dialect = _OPENAI) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            response = await self._run(RequestContext(request, self._tracing, dialect), route)
            if self.stopping:
                response.force_close()
            return response

        return handle

    async def run_detached(
        self, name: str, route: Callable[[BaseContext], Awaitable[web.StreamResponse]]
    ) -> web.Response:
        """Serves a request that has no connection. `name` is its span's."""
        response = await self._run(BaseContext(self._tracing, _OPENAI, name), route)
        assert isinstance(response, web.Response)
        return response

    async def _run(
        self, context: C, route: Callable[[C], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        # The outcome if the caller disconnects, which cancels this task or fails a write.
        outcome: tuple[int, str | None] = (499, "caller_left")
        try:
            response, outcome = await self._serve(context, route)
        except ConnectionError:
            response = web.Response(status=499)
        finally:
            context.end(*outcome)
            self._limiter.remove(context)
        return response

    async def _serve(
        self, context: C, route: Callable[[C], Awaitable[web.StreamResponse]]
    ) -> tuple[web.StreamResponse, tuple[int, str | None]]:
        try:
            self._limiter.add(context)
            response = await route(context)
            return response, (response.status, "server_reply" if response.status >= 400 else None)
        except ConnectionError:
            raise
        except Exception as error:
            failure = self._to_api_error(error, context)
        response = await context.send_error(failure)
        return response, (response.status, failure.code)

    def _to_api_error(self, error: Exception, context: BaseContext) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BatonError):
            if self.closed:
                return ApiError(503, "unavailable", "the gateway has stopped; send it again")
            return from_baton(error)
        ids = {"request_id": context.id, "trace_id": context.trace_id}
        log.error("a request failed", exc_info=error, extra=ids)
        return ApiError(500, "internal_error", "the gateway failed; its log has the cause")
