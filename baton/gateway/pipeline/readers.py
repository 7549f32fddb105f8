"""What the pipeline reads from a body. A big body is read in another process, so these are pure."""

from collections.abc import Mapping
from typing import NamedTuple

from baton.client import RequestOptions
from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError
from baton.gateway.http.fields import Json
from baton.gateway.http.scheduling import read_scheduling_options
from baton.gateway.http.sessions import Session, read_session
from baton.gateway.pipeline.api import Translate, Translation
from baton.gateway.reading.openings import recognise
from baton.gateway.reading.passthrough import PassedRequest, estimate_tokens
from baton.gateway.reading.request import RANDOM_SEED, CompletionRequest
from baton.gateway.reading.unsupported import Target
from baton.gateway.reading.ways import pass_through, read_request
from baton.net.protocol import EMBEDDINGS_PATH
from baton.text.prompts import InvalidField
from baton.v1.scheduler_pb2 import ModelOffer

_LEAST_FITTED_TOKENS = 1024


class Reading(NamedTuple):
    request: CompletionRequest | PassedRequest
    translation: Translation  # with no body


class Routing(NamedTuple):
    """What can be read before the model is known."""

    options: RequestOptions  # its model, and how it is scheduled
    session: Session
    streams: bool


def read_routing(
    headers: Mapping[str, str], tiers: Mapping[str, int | None], recognises: bool, body: Json
) -> Routing:
    """With `recognises`, a conversation that has no id gets a key for its cell."""
    model = fields.text(body, "model")
    options = read_scheduling_options(body, headers, tiers) | {"model": model}
    session = read_session(body, headers)
    if recognises and not session.id:
        session = recognise(session, body)
    return Routing(options, session, bool(body.get("stream")))


class Reader(NamedTuple):
    """Its methods raise ApiError and InvalidField."""

    path: str
    translate: Translate | None
    target: Target
    default_seed: int | None = None

    def read(self, body: Json) -> Reading:
        translation = self._translated(body)
        request = read_request(self.path, self.target, translation.body)
        offer = self.target.offer
        is_counted = isinstance(request, CompletionRequest) and offer and offer.text_digest
        if not is_counted and (fitted := _fitted(translation, offer)) is not translation.body:
            request = read_request(self.path, self.target, fitted)
        return Reading(request, translation._replace(body={}))

    def read_for_server(self, field: str, body: Json) -> Reading:
        translation, offer = self._translated(body), self.target.offer
        request = pass_through(self.path, offer, _fitted(translation, offer), field)
        return Reading(request, translation._replace(body={}))

    def estimate_tokens(self, body: Json) -> int:
        return estimate_tokens(self._translated(body).body)

    def way(self, body: Json) -> str:
        try:
            request = self.read(body).request
        except (ApiError, InvalidField):
            return "refused"
        if isinstance(request, PassedRequest):
            return "resumable" if request.resumable else "passthrough"
        return "tokens"

    def _translated(self, body: Json) -> Translation:
        translation = self._as_chat(body)
        if self.default_seed is None or self.path == EMBEDDINGS_PATH:
            return translation
        if translation.body.get("seed") not in (None, RANDOM_SEED):
            return translation
        return translation._replace(body={**translation.body, "seed": self.default_seed})

    def _as_chat(self, body: Json) -> Translation:
        if self.translate is None:
            return Translation(body)
        try:
            translation = self.translate(body, self.target.offer)
        except ApiError as error:
            error.is_from_translation = True
            raise
        chat = dict(translation.body)
        if model := body.get("model"):
            chat["model"] = model
        if chat.get("stream"):
            chat["stream_options"] = {"include_usage": True}
        return translation._replace(body=chat)


def _fitted(translation: Translation, offer: ModelOffer | None) -> Json:
    """Its body, with a max_tokens that is likely to fit beside a prompt that nobody has counted."""
    body = translation.body
    most = fields.integer(body, "max_tokens", 1) if translation.fit_max_tokens else None
    if not (most and offer and offer.context_tokens):
        return body
    estimate = estimate_tokens(body)
    if most >= offer.context_tokens - estimate // 2:  # so the context is what ends the answer
        return {name: body[name] for name in body if name != "max_tokens"}
    room = max(offer.context_tokens - estimate * 4 // 3, _LEAST_FITTED_TOKENS)
    return body if most <= room else {**body, "max_tokens": room}
