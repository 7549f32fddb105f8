"""Chooses the way that a request takes: as tokens, as a resumable passthrough or as a plain one."""

from baton.gateway.http.errors import ApiError, invalid
from baton.gateway.http.fields import Json
from baton.gateway.http.scheduling import BATON_FIELDS
from baton.gateway.reading.passthrough import PassedRequest, as_passthrough, reason_for
from baton.gateway.reading.request import CompletionRequest, parse_request
from baton.gateway.reading.unsupported import (
    Target,
    first_extension,
    first_unsupported,
    unsupported_error,
)
from baton.net.protocol import EMBEDDINGS_PATH
from baton.net.resumable import obstacle
from baton.text.prompts import InvalidField
from baton.v1.scheduler_pb2 import ModelOffer

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"


def read_request(path: str, target: Target, body: Json) -> CompletionRequest | PassedRequest:
    """Raises ApiError and InvalidField."""
    chat, offer = path == CHAT_PATH, target.offer
    if path == EMBEDDINGS_PATH:
        return _read_embeddings(offer, body)
    extension = first_extension(body, chat)
    if found := first_unsupported(body, chat, target, extension):
        if offer and not offer.passthrough:
            raise unsupported_error(found, chat, offer)
        return pass_through(path, offer, body, found.name)
    try:
        return parse_request(body, chat, target, extension)
    except (ApiError, InvalidField) as error:
        if not extension or (offer and not offer.passthrough):
            raise
        # The server may know a form of it that Baton does not.
        field = error.param if isinstance(error, ApiError) else None
        return pass_through(path, offer, body, field or extension)


def pass_through(path: str, offer: ModelOffer | None, body: Json, field: str) -> PassedRequest:
    """`field` is what keeps it from being sent as tokens."""
    resumable = False
    if offer and offer.renders and path == CHAT_PATH and body.get("model") not in [*offer.adapters]:
        resumable = not obstacle({name: body[name] for name in body if name not in BATON_FIELDS})
    return as_passthrough(path, body, reason_for(field), resumable)


def _read_embeddings(offer: ModelOffer | None, body: Json) -> PassedRequest:
    if offer and not offer.embeddings:
        message = (
            "this model makes no embeddings; serve an embedding model with `baton engine`, "
            "or call /v1/chat/completions"
        )
        raise ApiError(400, "unsupported_parameter", message, param="model")
    # vLLM also takes a chat, and llama.cpp `content`.
    if not any(body.get(name) for name in ("input", "messages", "content")):
        raise invalid("input", "must be text, token ids, or a list of either, and not empty")
    # It has no answer to keep room for, and max_tokens cannot be less than 1.
    return as_passthrough(EMBEDDINGS_PATH, body, "embeddings")._replace(whole=True, max_tokens=1)
