"""The routes of the OpenAI API."""

import enum
from typing import Any

from aiohttp import web
from grpc import StatusCode

from baton.client import AsyncClient, BatonError, RequestOptions
from baton.gateway import fields
from baton.gateway.answering import answer_in_events, answer_whole
from baton.gateway.asks import read_ask
from baton.gateway.catalog import Catalog, names_of
from baton.gateway.errors import ApiError, shortened
from baton.gateway.fields import Json
from baton.gateway.intake import Intake
from baton.gateway.passthrough import as_passthrough, relay_reply
from baton.gateway.settings import ApiSettings
from baton.gateway.shapes import ChatShape, TextShape
from baton.gateway.standing import bearer_key, read_standing
from baton.gateway.support import first_unsupported, refusal
from baton.gateway.visit import Visit
from baton.v1.scheduler_pb2 import ModelOffer


class _Way(enum.Enum):
    TOKENS = enum.auto()
    PASSED = enum.auto()
    REFUSED = enum.auto()


class Api:
    """Its methods raise ApiError and BatonError."""

    def __init__(
        self, settings: ApiSettings, client: AsyncClient, catalog: Catalog, intake: Intake
    ) -> None:
        self._tiers = settings.tier_priorities()
        self._client = client
        self._catalog = catalog
        self._intake = intake

    async def chat(self, visit: Visit) -> web.StreamResponse:
        return await self._complete(visit, chat=True)

    async def text(self, visit: Visit) -> web.StreamResponse:
        return await self._complete(visit, chat=False)

    async def models(self, visit: Visit) -> web.Response:
        return visit.json({"object": "list", "data": await self._cards(visit)})

    async def model(self, visit: Visit) -> web.Response:
        name = visit.request.match_info["name"]
        for card in await self._cards(visit):
            if card["id"] == name:
                return visit.json(card)
        message = f"model {shortened(name)!r} is unknown; /v1/models lists them"
        raise ApiError(404, "model_not_found", message, param="model")

    async def _admit(self, visit: Visit) -> str:
        key = bearer_key(visit.request.headers)
        await self._catalog.admit(key)
        return key

    async def _cards(self, visit: Visit) -> list[dict[str, Any]]:
        offers = await self._client.list_models(api_key=await self._admit(visit))
        return [_card(name, offer) for offer in offers for name in names_of(offer)]

    async def _complete(self, visit: Visit, chat: bool) -> web.StreamResponse:
        key = await self._admit(visit)
        body = await self._intake.read_body(visit)
        model = fields.text(body, "model")
        options = read_standing(body, visit.request.headers, self._tiers)
        options |= {"model": model, "api_key": key}
        visit.id = options["request_id"] or visit.id
        offer = await self._catalog.find_fresh(key, model)
        try:
            return await self._answer(visit, body, chat, options, offer)
        except BatonError as error:
            if error.code is not StatusCode.INVALID_ARGUMENT or visit.has_output:
                raise
            # What the model offers may have become known, or changed, while the request waited.
            newer = await self._catalog.find_anew(key, model)
            if newer is None or _way(body, chat, newer) is _way(body, chat, offer):
                raise
        visit.start_again()
        return await self._answer(visit, body, chat, options, newer)

    async def _answer(
        self,
        visit: Visit,
        body: Json,
        chat: bool,
        options: RequestOptions,
        offer: ModelOffer | None,
    ) -> web.StreamResponse:
        visit.model = offer.name if offer else ""
        way = _way(body, chat, offer)
        if way is _Way.REFUSED:
            assert offer
            raise refusal(body, chat, offer)
        if way is _Way.PASSED:
            passthrough = as_passthrough(visit.request.path, body)
            return await relay_reply(visit, visit.generate(None, options | passthrough))
        ask = read_ask(body, chat, offer)
        self._intake.hold_copies(visit, ask, options)
        streams = [visit.generate(prompt, own | options) for prompt, own in ask.choices()]
        shape = (ChatShape if chat else TextShape)(visit.id, options["model"] or visit.model, ask)
        return await (answer_in_events if ask.stream else answer_whole)(visit, streams, shape)


def _way(body: Json, chat: bool, offer: ModelOffer | None) -> _Way:
    if first_unsupported(body, chat, offer) is None:
        return _Way.TOKENS
    return _Way.PASSED if offer is None or offer.passthrough else _Way.REFUSED


def _card(name: str, offer: ModelOffer) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "baton",
        "root": offer.name,
        "max_model_len": offer.context_tokens or None,
    }
