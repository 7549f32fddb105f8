"""OpenAI's lists, which are read a page at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from baton.gateway.http.errors import invalid


class PageRequest(NamedTuple):
    after: str  # the id of the previous page's last item, or empty
    limit: int
    newest_first: bool


def read_page_request(query: Mapping[str, str], default_limit: int, most: int) -> PageRequest:
    limit = whole_number("limit", query.get("limit") or str(default_limit), 1, most)
    if (order := query.get("order") or "desc") not in ("asc", "desc"):
        raise invalid("order", "must be asc or desc")
    return PageRequest(query.get("after", ""), limit, order == "desc")


def whole_number(name: str, text: str, least: int, most: int) -> int:
    """For a query or a form, in which everything is text."""
    if text.isdecimal() and len(text) <= len(str(most)) and least <= int(text) <= most:
        return int(text)
    raise invalid(name, f"must be a whole number from {least:,} to {most:,}")


def list_object(items: Sequence[Mapping[str, Any]], has_more: bool) -> dict[str, Any]:
    first_id, last_id = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    ends = {"first_id": first_id, "last_id": last_id, "has_more": has_more}
    return {"object": "list", "data": items, **ends}
