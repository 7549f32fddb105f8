"""Decides whether a response is stored, finds the turns that came before it, and stores it."""

from dataclasses import replace
from functools import partial

from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.pipeline.api import Api, Received
from baton.gateway.responses.request import read_storing, translate
from baton.gateway.responses.serializer import ResponseSerializer
from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.storage.responses import Conversation, ResponseStore


async def prepare_answer(api: Api, store: ResponseStore, received: Received) -> Api:
    storing = await received.body.read(read_storing, received.share)
    history = await _history(store, received, storing.previous_id)
    if (tenant := await _storing_tenant(store, received, storing.store)) is None:
        return replace(api, translate=partial(translate, history=history))
    context = received.context

    async def save(response: bytes, input_lines: bytes, output_lines: bytes) -> bool:
        items, session = b"".join((history, input_lines, output_lines)), context.session
        input_bytes = len(items) - len(output_lines)
        conversation = Conversation(items, input_bytes, session.id or context.id, session.cell_key)
        try:
            if not storing.store and await store.database.failure():
                return False
            await store.save(tenant, context.id, response, conversation)
        except DatabaseUnavailable:
            if storing.store:
                raise
            return False
        return True

    return replace(
        api,
        translate=partial(translate, history=history, stores=True),
        serializer=partial(ResponseSerializer, save=save),
    )


async def prepare_count(api: Api, store: ResponseStore, received: Received) -> Api:
    storing = await received.body.read(read_storing, received.share)
    history = await _history(store, received, storing.previous_id)
    return replace(api, translate=partial(translate, history=history))


async def _history(store: ResponseStore, received: Received, previous_id: str) -> bytes:
    """The items of the earlier turns, whose session this request then joins."""
    if not previous_id:
        return b""
    found = await store.conversation(await received.find_tenant(), previous_id)
    if found is None:
        message, param = not_found(previous_id), "previous_response_id"
        raise ApiError(400, "previous_response_not_found", message, param=param)
    received.add_history(found.items)
    context = received.context
    context.session = context.session.continuing(found.session_id, found.cell_key)
    return found.items


async def _storing_tenant(
    store: ResponseStore, received: Received, is_wanted: bool | None
) -> str | None:
    """Whose it is stored as. None: it is not. Raises if it must be, and cannot be."""
    if is_wanted:
        tenant = await received.find_tenant()
        if await store.database.failure():
            await store.database.write(lambda _: None)  # which raises, unless it has just mended
        return tenant
    # A batch's results are in its file, and so many would push out the tenant's other responses.
    if is_wanted is False or not isinstance(received.context, RequestContext):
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
