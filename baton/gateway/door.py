"""What every request of the API goes through: its limits, its errors and its end."""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from baton.client import AsyncClient, BatonError
from baton.gateway.api import Api
from baton.gateway.errors import ApiError, from_baton, shortened
from baton.gateway.intake import Intake
from baton.gateway.visit import Visit
from baton.tracing import Tracing

log = logging.getLogger(__name__)

Route = Callable[[Visit], Awaitable[web.StreamResponse]]

_SERVED = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"


class Door:
    def __init__(self, api: Api, client: AsyncClient, intake: Intake, tracing: Tracing) -> None:
        self.stopping = False  # callers are asked to go elsewhere
        self.closed = False  # the answers that were still open have been cut off
        self._api = api
        self._client = client
        self._intake = intake
        self._tracing = tracing

    def routes(self) -> list[web.RouteDef]:
        """The last takes whatever is left, so add these after any others."""
        return [
            web.post("/v1/chat/completions", self._handler(self._api.chat)),
            web.post("/v1/completions", self._handler(self._api.text)),
            web.get("/v1/models", self._handler(self._api.models)),
            web.get("/v1/models/{name:.+}", self._handler(self._api.model)),
            web.route("*", r"/{other:[\s\S]*}", self._handler(_unknown)),
        ]

    def _handler(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            visit = Visit(request, self._client, self._tracing)
            # What stands if the caller leaves, which cancels this task or fails a write.
            outcome: tuple[int, str | None] = (499, "caller_left")
            try:
                response, outcome = await self._serve(visit, route)
            except ConnectionError:
                response = web.Response(status=499)
            finally:
                visit.end(*outcome)
                self._intake.leave(visit)
            if self.stopping:
                response.force_close()
            return response

        return handle

    async def _serve(
        self, visit: Visit, route: Route
    ) -> tuple[web.StreamResponse, tuple[int, str | None]]:
        try:
            self._intake.enter(visit)
            response = await route(visit)
            return response, (response.status, "server_reply" if response.status >= 400 else None)
        except ConnectionError:
            raise
        except Exception as error:
            failure = self._as_failure(error, visit)
        response = await visit.fail(failure)
        return response, (response.status, failure.code)

    def _as_failure(self, error: Exception, visit: Visit) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, BatonError):
            if self.closed:
                return ApiError(503, "unavailable", "the gateway has stopped; send it again")
            return from_baton(error)
        ids = {"request_id": visit.id, "trace_id": visit.trace_id}
        log.error("a request failed", exc_info=error, extra=ids)
        return ApiError(500, "internal_error", "the gateway failed; its log has the cause")


async def _unknown(visit: Visit) -> web.StreamResponse:
    asked = f"{visit.request.method} {shortened(visit.request.path)}"
    raise ApiError(404, "unknown_url", f"there is no {asked}; Baton serves {_SERVED}")
