"""Decides whether a response is stored, finds the turns that came before it, and stores it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.fields import Json
from baton.gateway.pipeline.api import Api, Received
from baton.gateway.responses.request import translate
from baton.gateway.responses.serializer import ResponseSerializer
from baton.gateway.responses.shapes import Node
from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.storage.responses import Conversation, ResponseStore

_PREVIOUS = "previous_response_id"


class _Wish(NamedTuple):
    store: bool | None  # None: if it can be
    previous_id: str


async def prepare_answer(api: Api, store: ResponseStore, received: Received) -> Api:
    wish = await received.body.read(_read_wish, received.share)
    history = await _history(store, received, wish.previous_id)
    if (tenant := await _storing_tenant(store, received, wish.store)) is None:
        return replace(api, translate=partial(translate, history=history))
    context = received.context

    async def save(response: bytes, input_lines: bytes, output_lines: bytes) -> bool:
        items, session = b"".join((history, input_lines, output_lines)), context.session
        input_bytes = len(items) - len(output_lines)
        conversation = Conversation(items, input_bytes, session.id or context.id, session.cell_key)
        try:
            if not wish.store and await store.database.failure():
                return False
            await store.save(tenant, context.id, response, conversation)
        except DatabaseUnavailable:
            if wish.store:
                raise
            return False
        return True

    return replace(
        api,
        translate=partial(translate, history=history, stores=True),
        serializer=partial(ResponseSerializer, save=save),
    )


async def prepare_count(api: Api, store: ResponseStore, received: Received) -> Api:
    wish = await received.body.read(_read_wish, received.share)
    history = await _history(store, received, wish.previous_id)
    return replace(api, translate=partial(translate, history=history))


def _read_wish(given: Json) -> _Wish:
    body = Node(given)
    return _Wish(body.optional_flag("store"), body.text(_PREVIOUS, ""))


async def _history(store: ResponseStore, received: Received, previous_id: str) -> bytes:
    """The items of the earlier turns, whose session this request then joins."""
    if not previous_id:
        return b""
    found = await store.conversation(await received.find_tenant(), previous_id)
    if found is None:
        raise ApiError(400, "previous_response_not_found", not_found(previous_id), param=_PREVIOUS)
    received.add_history(found.items)
    context = received.context
    context.session = context.session.continuing(found.session_id, found.cell_key)
    return found.items


async def _storing_tenant(
    store: ResponseStore, received: Received, wish: bool | None
) -> str | None:
    """Whose it is stored as. None: it is not. Raises if it must be, and cannot be."""
    if wish:
        tenant = await received.find_tenant()
        if await store.database.failure():
            await store.database.write(lambda _: None)  # which raises, unless it has just mended
        return tenant
    # A batch's results are in its file, and so many would push out the tenant's other responses.
    if wish is False or not isinstance(received.context, RequestContext):
        return None
    try:
        tenant = await received.find_tenant()
    except ApiError:
        return None
    return None if await store.database.failure() else tenant


def not_found(response_id: str) -> str:
    return (
        f"there is no response {shortened(response_id)!r}: it was not stored, or it has been "
        "deleted or has expired"
    )
