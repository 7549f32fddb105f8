"""Runs a request that has no HTTP connection, such as a line of a batch."""

from typing import NamedTuple

from aiohttp import web

from baton.gateway.http.context import BaseContext
from baton.gateway.http.middleware import Middleware
from baton.gateway.pipeline.api import Api
from baton.gateway.pipeline.service import BatchLine, Pipeline


class Result(NamedTuple):
    """What a caller over HTTP would have got."""

    status: int
    body: bytes  # JSON, unless an attached server has replied with something else
    retry_after_s: float | None


class LineRun:
    def __init__(
        self, pipeline: Pipeline, middleware: Middleware, api: Api, line: BatchLine
    ) -> None:
        self._pipeline, self._middleware = pipeline, middleware
        self._api, self._line = api, line
        self._context: BaseContext | None = None

    @property
    def has_begun(self) -> bool:
        """While it runs: whether any of its answer has come."""
        return self._context is not None and self._context.has_begun

    async def run(self) -> Result:
        """A failure is a result too. Cancelling this cancels the request."""
        response = await self._middleware.run_detached(f"batch {self._api.path}", self._answer)
        assert isinstance(response.body, bytes)
        wait_ms = response.headers.get("Retry-After-Ms")
        return Result(response.status, response.body, float(wait_ms) / 1000 if wait_ms else None)

    async def _answer(self, context: BaseContext) -> web.StreamResponse:
        self._context = context
        try:
            return await self._pipeline.answer_line(context, self._api, self._line)
        finally:
            self._context = None
