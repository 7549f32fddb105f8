"""The routes of the Responses API."""

from aiohttp import web

from baton.gateway.http.context import RequestContext
from baton.gateway.http.dialect import Dialect
from baton.gateway.http.errors import ApiError
from baton.gateway.http.middleware import Middleware
from baton.gateway.pipeline.api import Api
from baton.gateway.pipeline.service import Pipeline
from baton.gateway.responses.request import translate
from baton.gateway.responses.serializer import ResponseSerializer
from baton.gateway.responses.shapes import NOTHING_STORED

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


def routes(pipeline: Pipeline, middleware: Middleware) -> list[web.RouteDef]:
    async def create(context: RequestContext) -> web.StreamResponse:
        return await pipeline.answer(context, _API)

    async def count(context: RequestContext) -> web.StreamResponse:
        tokens = await pipeline.count_tokens(context, _API)
        return context.json({"object": "response.input_tokens", "input_tokens": tokens})

    dialect = Dialect("resp_")
    return [
        web.post("/v1/responses", middleware.wrap(create, dialect)),
        web.post("/v1/responses/input_tokens", middleware.wrap(count, dialect)),
        web.route("*", "/v1/responses/{id:resp_.+}", middleware.wrap(_not_stored)),
    ]


async def _not_stored(context: RequestContext) -> web.StreamResponse:
    raise ApiError(404, "response_not_found", f"there is no such response: {NOTHING_STORED}")
