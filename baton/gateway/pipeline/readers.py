"""What the pipeline reads from a body. A big body is read in another process, so these are pure."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from baton.client import RequestOptions
from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError
from baton.gateway.http.fields import Json
from baton.gateway.http.scheduling import read_scheduling_options
from baton.gateway.pipeline.api import Translate, Translation
from baton.gateway.reading.passthrough import PassedRequest, estimate_tokens
from baton.gateway.reading.request import CompletionRequest
from baton.gateway.reading.unsupported import Target
from baton.gateway.reading.ways import pass_through, read_request
from baton.text.prompts import InvalidField
from baton.v1.scheduler_pb2 import Chat, ModelOffer


class Reading(NamedTuple):
    request: CompletionRequest | PassedRequest
    translation: Translation  # with no body


def read_routing(
    headers: Mapping[str, str], tiers: Mapping[str, int | None], body: Json
) -> RequestOptions:
    """What can be read before the model is known: its name, and how the request is scheduled."""
    model = fields.text(body, "model")
    return read_scheduling_options(body, headers, tiers) | {"model": model}


class Reader(NamedTuple):
    """Its methods raise ApiError and InvalidField."""

    path: str
    translate: Translate | None
    target: Target

    def read(self, body: Json) -> Reading:
        translation = self._translated(body)
        request = read_request(self.path, self.target, translation.body)
        return Reading(request, translation._replace(body={}))

    def read_for_server(self, field: str, body: Json) -> Reading:
        translation = self._translated(body)
        request = pass_through(self.path, self.target.offer, translation.body, field)
        return Reading(request, translation._replace(body={}))

    def estimate_tokens(self, body: Json) -> int:
        return estimate_tokens(self._translated(body).body)

    def way(self, body: Json) -> Hashable:
        """It differs between two targets if they would be sent different things."""
        try:
            request = self.read(body).request
        except (ApiError, InvalidField):
            return None
        if isinstance(request, PassedRequest):
            return "passthrough", request.passthrough.resumable
        prompt = request.prompts[0]
        tools = prompt.tools if isinstance(prompt, Chat) else ()
        return "tokens", len(tools), sum(tool.strict for tool in tools)

    def _translated(self, body: Json) -> Translation:
        if self.translate is None:
            return Translation(body)
        translation = self.translate(body, offer := self.target.offer)
        chat = dict(translation.body)
        if model := body.get("model"):
            chat["model"] = model
        if chat.get("stream"):
            chat["stream_options"] = {"include_usage": True}
        if translation.fit_max_tokens and offer and _cannot_fit(chat, offer):
            del chat["max_tokens"]  # so it is as long as fits, even behind a server
        return translation._replace(body=chat)


def _cannot_fit(chat: Json, offer: ModelOffer) -> bool:
    """Even if the prompt has half the tokens that it seems to."""
    most = fields.integer(chat, "max_tokens", 1)
    return most is not None and 0 < offer.context_tokens <= most + estimate_tokens(chat) // 2
