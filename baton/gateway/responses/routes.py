"""The routes of the Responses API."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aiohttp import web

from baton.gateway.http.context import RequestContext
from baton.gateway.http.dialect import Dialect
from baton.gateway.http.errors import ApiError
from baton.gateway.http.middleware import Middleware
from baton.gateway.http.paging import read_page_request
from baton.gateway.pipeline.api import Api
from baton.gateway.pipeline.service import Pipeline
from baton.gateway.responses.request import translate
from baton.gateway.responses.serializer import ResponseSerializer
from baton.gateway.responses.shapes import Node
from baton.gateway.responses.storing import not_found, prepare_answer, prepare_count
from baton.gateway.responses.transcript import page_of
from baton.gateway.storage.responses import ResponseStore
from baton.gateway.storage.sweeper import Sweeper

T = TypeVar("T")

_PAGE, _MAX_PAGE = 20, 100

_API = Api(
    translate=translate,
    serializer=ResponseSerializer,
    tiers={"ultrafast": "priority"},
    field_names={
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "grammar": "text.format",
        "verbosity": "text.verbosity",
        "reasoning_effort": "reasoning.effort",
        "logprobs": "include",
    },
)


def answering_api(store: ResponseStore) -> Api:
    return replace(_API, prepare=partial(prepare_answer, _API, store))


class ResponsesApi:
    def __init__(self, pipeline: Pipeline, store: ResponseStore, sweeper: Sweeper) -> None:
        self._pipeline = pipeline
        self._store = store
        self._sweeper = sweeper
        self._counting = replace(_API, prepare=partial(prepare_count, _API, store))

    def routes(self, middleware: Middleware) -> list[web.RouteDef]:
        wrap = partial(middleware.wrap, dialect=Dialect("resp_"))
        create = partial(self._pipeline.answer, api=answering_api(self._store))
        return [
            web.post("/v1/responses", wrap(create)),
            web.post("/v1/responses/input_tokens", wrap(self._count)),
            web.get("/v1/responses/{id}", wrap(self._retrieve)),
            web.get("/v1/responses/{id}/input_items", wrap(self._list_input)),
            web.delete("/v1/responses/{id}", wrap(self._delete)),
        ]

    async def _count(self, context: RequestContext) -> web.Response:
        tokens = await self._pipeline.count_tokens(context, self._counting)
        return context.json({"object": "response.input_tokens", "input_tokens": tokens})

    async def _retrieve(self, context: RequestContext) -> web.Response:
        if context.request.query.get("stream", "false").lower() != "false":
            raise Node({}).unsupported("stream", "a stored response is whole, so read it whole")
        return _reply(context, await self._find(context, self._store.response))

    async def _list_input(self, context: RequestContext) -> web.Response:
        request = read_page_request(context.request.query, _PAGE, _MAX_PAGE)
        found = await self._find(context, self._store.conversation)
        page = await asyncio.to_thread(page_of, found.items[: found.input_bytes], request)
        return _reply(context, page)

    async def _delete(self, context: RequestContext) -> web.Response:
        await self._find(context, self._store.delete)
        self._sweeper.wake()
        response_id = context.request.match_info["id"]
        return context.json({"id": response_id, "object": "response", "deleted": True})

    async def _find(
        self, context: RequestContext, look: Callable[[str, str], Awaitable[T | None]]
    ) -> T:
        response_id = context.request.match_info["id"]
        if found := await look((await self._pipeline.identify(context)).tenant, response_id):
            return found
        raise ApiError(404, "response_not_found", not_found(response_id))


def _reply(context: RequestContext, body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json", headers=context.headers())
