"""The routes of the OpenAI API."""

from functools import partial
from typing import Any

from aiohttp import web

from baton.client import RequestOptions
from baton.gateway.catalog import names_of
from baton.gateway.cells.loads import Demand
from baton.gateway.cells.route import Route
from baton.gateway.cells.router import Router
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
from baton.text.lanes import BYTES_PER_TOKEN, Share
from baton.v1.scheduler_pb2 import Caller, ModelOffer

_SERVED = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"


class OpenAiApi:
    """Its methods raise ApiError and BatonError."""

    def __init__(self, settings: ApiSettings, router: Router, limiter: RequestLimiter) -> None:
        self._tiers = settings.tier_priorities()
        self._router = router
        self._pool = router.pool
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

    async def _cards(self, context: RequestContext) -> list[dict[str, Any]]:
        key = bearer_key(context.request.headers)
        await self._pool.authenticate(key)
        named: dict[str, list[ModelOffer]] = {}
        for offer in await self._pool.list_models(key):
            for name in names_of(offer):
                named.setdefault(name, []).append(offer)
        return [_card(name, offers) for name, offers in named.items()]

    async def _complete(self, context: RequestContext) -> web.StreamResponse:
        key = bearer_key(context.request.headers)
        voucher = await self._pool.authenticate(key)
        caller = await voucher.catalog.caller(key)
        share = self._share(caller, None)
        body = Body(await self._limiter.read_body(context), self._parser)
        headers = scheduling_headers(context.request.headers)
        options = await body.read(partial(read_routing, headers, self._tiers), share or Share())
        model = options["model"] or await self._pool.default_model(key)
        options |= {"api_key": key, "model": model}
        context.id = options["request_id"] or context.id
        priority = self._priority(caller, options["priority"])
        demand = Demand(key, model, priority, context.body_bytes // BYTES_PER_TOKEN)
        return await self._router.serve(
            context, demand, partial(self._answer, context, body, options)
        )

    async def _answer(
        self, context: RequestContext, body: Body, options: RequestOptions, route: Route
    ) -> web.StreamResponse:
        caller = await route.cell.catalog.caller(route.demand.key, options["tenant"] or "")
        completion = Completion(context, route, body, options, self._limiter, self._tokenizers)
        return await completion.answer(self._share(caller, options["priority"]))

    def _priority(self, caller: Caller | None, claimed: int | None) -> int:
        """What a scheduler will make of it."""
        if claimed is not None:
            return claimed
        return max(0, caller.most_urgent_priority if caller else 0, key=self._urgency)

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
