"""Whose a request is."""

from typing import NamedTuple

from baton.gateway.cells.cell import Cell
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, invalid
from baton.net.keys import is_batch_token
from baton.net.protocol import MAX_NAME_CHARS, is_name


class Identity(NamedTuple):
    key: str
    tenant: str
    cell: Cell  # one that takes the key


def key_of(context: RequestContext) -> str:
    """A scheduler takes a batch's token as it does a key, so it is refused here."""
    key = context.dialect.key(context.request.headers)
    if is_batch_token(key):
        raise ApiError(401, "invalid_api_key", "a batch's token is no API key; send a key")
    return key


async def find_tenant(cell: Cell, key: str, claimed: str) -> str:
    """For a key that the cell has authenticated."""
    if caller := await cell.catalog.caller(key, claimed):
        return caller.tenant
    if not is_name(claimed):
        raise invalid("tenant", f"must be up to {MAX_NAME_CHARS} printable characters")
    raise ApiError(503, "unavailable", "no scheduler has said whose this request is; send it again")
