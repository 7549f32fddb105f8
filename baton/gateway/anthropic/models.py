"""Describes models, as Anthropic's Models API does."""

from collections.abc import Mapping, Sequence
from typing import Any

from baton.gateway.http.errors import invalid, shortened
from baton.v1.scheduler_pb2 import ModelOffer

_DEFAULT_LIMIT = 20
_MAX_LIMIT = 1000


def model_info(name: str, offers: Sequence[ModelOffer]) -> dict[str, Any]:
    """Where cells differ, it has the context that holds in all of them."""
    context = min((offer.context_tokens for offer in offers if offer.context_tokens), default=None)
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",  # the specification's value for an unknown date
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


def page(models: Mapping[str, Sequence[ModelOffer]], query: Mapping[str, str]) -> dict[str, Any]:
    names, limit = list(models), _limit(query)
    if "before_id" in query:
        names = names[: _position(names, query, "before_id")]
        shown = names[-limit:]
    else:
        names = names[_position(names, query, "after_id") + 1 :] if "after_id" in query else names
        shown = names[:limit]
    return {
        "data": [model_info(name, models[name]) for name in shown],
        "has_more": len(names) > limit,
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
    }


def _limit(query: Mapping[str, str]) -> int:
    given = query.get("limit", str(_DEFAULT_LIMIT))
    if not (given.isdecimal() and len(given) < 10 and 1 <= int(given) <= _MAX_LIMIT):
        raise invalid("limit", f"must be a whole number from 1 to {_MAX_LIMIT:,}")
    return int(given)


def _position(names: list[str], query: Mapping[str, str], cursor: str) -> int:
    if query[cursor] not in names:
        raise invalid(cursor, f"{shortened(query[cursor])!r} is not a model's id")
    return names.index(query[cursor])
