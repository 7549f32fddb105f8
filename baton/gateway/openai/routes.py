"""The routes of the OpenAI API."""

from functools import partial
from typing import Any

from aiohttp import web

from baton.client import AsyncClient
from baton.gateway.catalog import ModelCatalog, names_of
from baton.gateway.http.bodies import Body, BodyParser
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.http.middleware import Middleware
from baton.gateway.http.scheduling import bearer_key, scheduling_headers
from baton.gateway.openai.completion import Completion
from baton.gateway.openai.reading import CHAT_PATH, read_routing
from baton.gateway.settings import ApiSettings
from baton.gateway.text.tokenizers import Tokenizers
from baton.text.lanes import Share
from baton.v1.scheduler_pb2 import Caller, ModelOffer

_SERVED = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"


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
        self._urgency = settings.urgency
        self._parser = BodyParser()
        self._tokenizers = Tokenizers()

    def close(self) -> None:
        self._parser.close()
        self._tokenizers.close()

    def routes(self, middleware: Middleware) -> list[web.RouteDef]:
        """The last takes whatever is left, so add these after any others."""
        wrap = middleware.wrap
        return [
            web.post(CHAT_PATH, wrap(self._complete)),
            web.post("/v1/completions", wrap(self._complete)),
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

    async def _complete(self, context: RequestContext) -> web.StreamResponse:
        key = await self._authenticate(context)
        share = self._share(await self._catalog.caller(key), None)
        body = Body(await self._limiter.read_body(context), self._parser)
        headers = scheduling_headers(context.request.headers)
        options = await body.read(partial(read_routing, headers, self._tiers), share or Share())
        options["api_key"] = key
        context.id = options["request_id"] or context.id
        caller = await self._catalog.caller(key, options["tenant"] or "")
        share = self._share(caller, options["priority"])
        completion = Completion(context, body, options, self._limiter, self._tokenizers)
        return await completion.answer(self._client, self._catalog, share)

    def _share(self, caller: Caller | None, priority: int | None) -> Share | None:
        """A priority that the key may not use gains nothing here, and the scheduler refuses it."""
        if caller is None:
            return None
        urgency = self._urgency(priority or 0)
        if caller.HasField("most_urgent_priority"):
            urgency = max(urgency, self._urgency(caller.most_urgent_priority))
        return Share(caller.tenant, caller.weight, urgency)


async def _not_found(context: RequestContext) -> web.StreamResponse:
    asked = f"{context.request.method} {shortened(context.request.path)}"
    raise ApiError(404, "unknown_url", f"there is no {asked}; Baton serves {_SERVED}")


def _card(name: str, offer: ModelOffer) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "root": offer.name,
        "max_model_len": offer.context_tokens or None,
    }
