"""What the routes read from a body. A big body is read in another process, so these are pure."""

from collections.abc import Mapping

from baton.client import RequestOptions
from baton.gateway.http import fields
from baton.gateway.http.fields import Json
from baton.gateway.http.scheduling import read_scheduling_options
from baton.gateway.openai.passthrough import as_passthrough
from baton.gateway.openai.request import CompletionRequest, parse_request
from baton.gateway.openai.unsupported import first_unsupported, unsupported_error
from baton.v1.scheduler_pb2 import ModelOffer

CHAT_PATH = "/v1/chat/completions"


def read_routing(
    headers: Mapping[str, str], tiers: Mapping[str, int | None], body: Json
) -> RequestOptions:
    """What can be read before the model is known: its name, and how the request is scheduled."""
    model = fields.text(body, "model")
    return read_scheduling_options(body, headers, tiers) | {"model": model}


def read_request(
    path: str, offer: ModelOffer | None, body: Json
) -> CompletionRequest | RequestOptions:
    """A request for tokens or, if the model's workers cannot serve one, a passthrough's options."""
    chat = path == CHAT_PATH
    if first_unsupported(body, chat, offer) is None:
        return parse_request(body, chat, offer)
    if offer is None or offer.passthrough:
        return as_passthrough(path, body)
    raise unsupported_error(body, chat, offer)


def needs_server(path: str, offer: ModelOffer | None, body: Json) -> bool:
    return first_unsupported(body, path == CHAT_PATH, offer) is not None
