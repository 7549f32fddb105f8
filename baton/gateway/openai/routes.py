"""The routes of the OpenAI API."""

from functools import partial
from typing import Any

from aiohttp import web

from baton.gateway.http.context import RequestContext
from baton.gateway.http.dialect import Dialect
from baton.gateway.http.errors import ApiError, shortened, unknown_model
from baton.gateway.http.middleware import Middleware
from baton.gateway.openai.serializers import ChatSerializer, CompletionSerializer
from baton.gateway.pipeline.api import Api
from baton.gateway.pipeline.service import Pipeline
from baton.gateway.reading.ways import CHAT_PATH, COMPLETIONS_PATH
from baton.net.protocol import EMBEDDINGS_PATH
from baton.v1.scheduler_pb2 import ModelOffer

_SERVED = (
    "POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /v1/embeddings, "
    "GET /v1/models, and /v1/files and /v1/batches"
)
#: By the prefix of their ids.
APIS = {
    "chatcmpl-": Api(path=CHAT_PATH, serializer=ChatSerializer),
    "cmpl-": Api(path=COMPLETIONS_PATH, serializer=CompletionSerializer),
    "embd-": Api(path=EMBEDDINGS_PATH),
}


def routes(pipeline: Pipeline, middleware: Middleware) -> list[web.RouteDef]:
    """The last takes whatever is left, so add these after any others."""
    wrap = middleware.wrap
    return [
        *(
            web.post(api.path, wrap(partial(pipeline.answer, api=api), Dialect(id_prefix)))
            for id_prefix, api in APIS.items()
        ),
        web.get("/v1/models", wrap(partial(_list_models, pipeline))),
        web.get("/v1/models/{name:.+}", wrap(partial(_get_model, pipeline))),
        web.delete(r"/v1/sessions/{id:[\s\S]+}", wrap(partial(_end_session, pipeline))),
        web.route("*", r"/{other:[\s\S]*}", wrap(_not_found)),
    ]


async def _list_models(pipeline: Pipeline, context: RequestContext) -> web.Response:
    return context.json({"object": "list", "data": await _cards(pipeline, context)})


async def _get_model(pipeline: Pipeline, context: RequestContext) -> web.Response:
    name = context.request.match_info["name"]
    for card in await _cards(pipeline, context):
        if card["id"] == name:
            return context.json(card)
    raise unknown_model(name)


async def _end_session(pipeline: Pipeline, context: RequestContext) -> web.Response:
    session_id = context.request.match_info["id"]
    await pipeline.end_session(context, session_id)
    return context.json({"id": session_id, "object": "session", "deleted": True})


async def _cards(pipeline: Pipeline, context: RequestContext) -> list[dict[str, Any]]:
    return [_card(name, offers) for name, offers in (await pipeline.models(context)).items()]


async def _not_found(context: RequestContext) -> web.StreamResponse:
    asked = f"{context.request.method} {shortened(context.request.path)}"
    raise ApiError(404, "unknown_url", f"there is no {asked}; Baton serves {_SERVED}")


def _card(name: str, offers: list[ModelOffer]) -> dict[str, Any]:
    """Where cells differ, it has the context that holds in all of them."""
    contexts = (offer.context_tokens for offer in offers if offer.context_tokens)
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "root": offers[0].name,
        "max_model_len": min(contexts, default=None),
    }
