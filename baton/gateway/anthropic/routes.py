"""The routes of Anthropic's API."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from baton.gateway.anthropic.dialect import AnthropicDialect
from baton.gateway.anthropic.models import model_info, page
from baton.gateway.anthropic.reply import MessageSerializer
from baton.gateway.anthropic.request import translate, translate_for_counting
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, shortened, unknown_model
from baton.gateway.http.middleware import Middleware
from baton.gateway.pipeline.api import Api
from baton.gateway.pipeline.service import Pipeline

Routes = Callable[[Pipeline, Middleware], list[web.RouteDef]]

_SERVED = "POST /v1/messages and /v1/messages/count_tokens"
_DIALECT = AnthropicDialect("req_")
_MESSAGES = Api(
    translate=translate,
    serializer=MessageSerializer,
    tiers={"standard_only": "default"},
    field_names={
        "stop": "stop_sequences",
        "grammar": "output_config.format",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
    },
)
_COUNTING = replace(_MESSAGES, translate=translate_for_counting)


def routes(pipeline: Pipeline, middleware: Middleware) -> list[web.RouteDef]:
    wrap, create = middleware.wrap, partial(pipeline.answer, api=_MESSAGES)
    return [
        web.post("/v1/messages", wrap(create, AnthropicDialect("msg_"))),
        web.post("/v1/messages/count_tokens", wrap(partial(_count, pipeline), _DIALECT)),
        web.route("*", r"/v1/messages{other:(/[\s\S]*)?}", wrap(_not_found, _DIALECT)),
    ]


def sharing_models(others: Routes) -> Routes:
    """Another API's routes. Anthropic's clients ask for models at the same paths."""

    def shared(pipeline: Pipeline, middleware: Middleware) -> list[web.RouteDef]:
        own = {"/v1/models": _list_models, "/v1/models/{name:.+}": _get_model}

        def share(route: web.RouteDef) -> web.RouteDef:
            ours = middleware.wrap(partial(own[route.path], pipeline), _DIALECT)
            return web.get(route.path, partial(_by_client, ours, route.handler))

        return [share(each) if each.path in own else each for each in others(pipeline, middleware)]

    return shared


async def _by_client(ours: Handler, theirs: Handler, request: web.Request) -> web.StreamResponse:
    return await (ours if "anthropic-version" in request.headers else theirs)(request)


async def _count(pipeline: Pipeline, context: RequestContext) -> web.Response:
    return context.json({"input_tokens": await pipeline.count_tokens(context, _COUNTING)})


async def _list_models(pipeline: Pipeline, context: RequestContext) -> web.Response:
    return context.json(page(await pipeline.models(context), context.request.query))


async def _get_model(pipeline: Pipeline, context: RequestContext) -> web.Response:
    name, models = context.request.match_info["name"], await pipeline.models(context)
    if name not in models:
        raise unknown_model(name)
    return context.json(model_info(name, models[name]))


async def _not_found(context: RequestContext) -> web.StreamResponse:
    asked = f"{context.request.method} {shortened(context.request.path)}"
    raise ApiError(404, "unknown_url", f"there is no {asked}; Baton serves {_SERVED}")
