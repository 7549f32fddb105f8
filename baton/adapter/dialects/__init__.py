"""One dialect for each kind of server, and telling which kind a server is."""

from baton.adapter.dialects.base import Dialect, EngineRequest, Output, ServerInfo, TokenDialect
from baton.adapter.dialects.llama import Llama
from baton.adapter.dialects.sglang import Sglang
from baton.adapter.dialects.vllm import Vllm
from baton.adapter.http.client import ServerClient
from baton.adapter.http.errors import RequestRejected, ServerBusy
from baton.adapter.http.sse import Json
from baton.adapter.settings import EngineSettings
from baton.errors import StartupError

__all__ = [
    "Ask",
    "Dialect",
    "EngineRequest",
    "Facts",
    "Output",
    "ServerInfo",
    "TokenDialect",
    "detect",
]

# The released names.
Ask = EngineRequest
Facts = ServerInfo

_DIALECTS = (Vllm, Sglang, Llama, Dialect)


async def detect(server: ServerClient, settings: EngineSettings) -> Dialect:
    """Raises ServerError and StartupError."""
    cards = await _cards(server)
    card = _choose([card for card in cards if not card.get("parent")], settings.server_model)
    if settings.dialect == "auto":
        kind = next((d for d in _DIALECTS if d.owner == card.get("owned_by")), Dialect)
    else:
        kind = next(d for d in _DIALECTS if d.name == settings.dialect)
    return kind(server, card, [each["id"] for each in cards if each.get("parent")])


async def _cards(server: ServerClient) -> list[Json]:
    try:
        cards = [dict(card) for card in (await server.json("/v1/models"))["data"] or ()]
    except (RequestRejected, ValueError, LookupError, TypeError):
        raise RequestRejected("it has no list of models at /v1/models; check --url") from None
    if not cards:
        raise ServerBusy("it lists no model yet")
    return cards


def _choose(cards: list[Json], wanted: str | None) -> Json:
    names = ", ".join(repr(card["id"]) for card in cards[:16])
    if wanted:
        cards = [card for card in cards if card["id"] == wanted]
    # vLLM lists a model once for each of its names.
    if len({card.get("root") or card["id"] for card in cards}) != 1:
        raise StartupError(f"set --server-model to one of the server's models: {names}")
    return cards[0]
