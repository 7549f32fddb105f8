"""The routes of the OpenAI API."""

import enum
from functools import partial
from typing import Any

from aiohttp import web
from grpc import StatusCode

from baton.client import AsyncClient, BatonError, RequestOptions
from baton.gateway.catalog import ModelCatalog, names_of
from baton.gateway.http import fields
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.fields import Json
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.http.middleware import Middleware
from baton.gateway.http.scheduling import bearer_key, read_scheduling_options
from baton.gateway.openai.generation import generate_full, generate_stream
from baton.gateway.openai.passthrough import as_passthrough, relay_reply
from baton.gateway.openai.request import parse_request
from baton.gateway.openai.serializers import ChatSerializer, CompletionSerializer
from baton.gateway.openai.unsupported import first_unsupported, unsupported_error
from baton.gateway.settings import ApiSettings
from baton.v1.scheduler_pb2 import ModelOffer

_SERVED = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"


class _Mode(enum.Enum):
    """How a request is served."""

    TOKENS = enum.auto()
    PASSTHROUGH = enum.auto()
    REFUSED = enum.auto()


class OpenAiApi:
    """Its methods raise ApiError and BatonError."""

    def __init__(
        self,
        settings: ApiSettings,
        client: AsyncClient,
        catalog: ModelCatalog,
        limiter: RequestLimiter,
    ) -> None:
        self._tiers = settings.tier_priorities()
        self._client = client
        self._catalog = catalog
        self._limiter = limiter

    def routes(self, middleware: Middleware) -> list[web.RouteDef]:
        """The last takes whatever is left, so add these after any others."""
        wrap = middleware.wrap
        return [
            web.post("/v1/chat/completions", wrap(partial(self._complete, chat=True))),
            web.post("/v1/completions", wrap(partial(self._complete, chat=False))),
            web.get("/v1/models", wrap(self._list_models)),
            web.get("/v1/models/{name:.+}", wrap(self._get_model)),
            web.route("*", r"/{other:[\s\S]*}", wrap(_not_found)),
        ]

    async def _list_models(self, context: RequestContext) -> web.Response:
        return context.json({"object": "list", "data": await self._cards(context)})

    async def _get_model(self, context: RequestContext) -> web.Response:
        name = context.request.match_info["name"]
        for card in await self._cards(context):
            if card["id"] == name:
                return context.json(card)
        message = f"model {shortened(name)!r} is unknown; /v1/models lists them"
        raise ApiError(404, "model_not_found", message, param="model")

    async def _authenticate(self, context: RequestContext) -> str:
        key = bearer_key(context.request.headers)
        await self._catalog.authenticate(key)
        return key

    async def _cards(self, context: RequestContext) -> list[dict[str, Any]]:
        offers = await self._client.list_models(api_key=await self._authenticate(context))
        return [_card(name, offer) for offer in offers for name in names_of(offer)]

    async def _complete(self, context: RequestContext, chat: bool) -> web.StreamResponse:
        key = await self._authenticate(context)
        body = await self._limiter.read_body(context)
        model = fields.text(body, "model")
        options = read_scheduling_options(body, context.request.headers, self._tiers)
        options |= {"model": model, "api_key": key}
        context.id = options["request_id"] or context.id
        offer = await self._catalog.find_fresh(key, model)
        try:
            return await self._answer(context, body, chat, options, offer)
        except BatonError as error:
            if error.code is not StatusCode.INVALID_ARGUMENT or context.has_output:
                raise
            # What the model offers may have become known, or changed, while the request waited.
            newer = await self._catalog.find_after_join(key, model)
            if newer is None or _choose_mode(body, chat, newer) is _choose_mode(body, chat, offer):
                raise
        context.cancel_streams()
        return await self._answer(context, body, chat, options, newer)

    async def _answer(
        self,
        context: RequestContext,
        body: Json,
        chat: bool,
        options: RequestOptions,
        offer: ModelOffer | None,
    ) -> web.StreamResponse:
        context.model = offer.name if offer else ""
        mode = _choose_mode(body, chat, offer)
        if mode is _Mode.REFUSED:
            assert offer
            raise unsupported_error(body, chat, offer)
        if mode is _Mode.PASSTHROUGH:
            passthrough = as_passthrough(context.request.path, body)
            return await relay_reply(context, context.generate(None, options | passthrough))
        parsed = parse_request(body, chat, offer)
        shared = parsed.options | options
        self._limiter.reserve_choices(context, len(parsed.prompts), parsed.n, shared)
        streams = [context.generate(prompt, each | options) for prompt, each in parsed.choices()]
        serializer = ChatSerializer if chat else CompletionSerializer
        generate = generate_stream if parsed.stream else generate_full
        model = options["model"] or context.model
        return await generate(context, streams, serializer(context.id, model, parsed))


async def _not_found(context: RequestContext) -> web.StreamResponse:
    asked = f"{context.request.method} {shortened(context.request.path)}"
    raise ApiError(404, "unknown_url", f"there is no {asked}; Baton serves {_SERVED}")


def _choose_mode(body: Json, chat: bool, offer: ModelOffer | None) -> _Mode:
    if first_unsupported(body, chat, offer) is None:
        return _Mode.TOKENS
    return _Mode.PASSTHROUGH if offer is None or offer.passthrough else _Mode.REFUSED


def _card(name: str, offer: ModelOffer) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "root": offer.name,
        "max_model_len": offer.context_tokens or None,
    }
