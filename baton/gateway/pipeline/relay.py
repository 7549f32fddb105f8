"""Brings a server's reply to a passthrough back as it is."""

import asyncio
import contextlib
import json

from aiohttp import web

from baton.client import AsyncStream, Reply
from baton.gateway.http.context import BaseContext, RequestContext
from baton.gateway.http.errors import (
    RETRY_AFTER_S,
    ApiError,
    ContextExceeded,
    from_server,
    retry_headers,
)
from baton.gateway.http.sse import WAITING
from baton.gateway.pipeline import generation
from baton.net.protocol import EVENT_STREAM

_MAX_ERROR_BYTES = 4096
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


async def relay_reply(context: BaseContext, stream: AsyncStream) -> web.StreamResponse:
    first = await stream.read()
    reply = checked(first.reply if first else None)
    if reply.content_type.startswith(EVENT_STREAM):
        return await _relay_events(context.connected(), stream, reply)
    # Held back until it is whole, so that one that is cut off gets an error's status.
    reply = checked((await stream.result()).reply)
    if context.response is not None:  # a head was sent while it waited for the model to join
        raise from_server(reply.status, reply.data.decode(errors="replace"))
    headers = context.headers() | {"Content-Type": reply.content_type or "application/json"}
    if reply.status in (429, 503):
        headers |= retry_headers(RETRY_AFTER_S)
    data = _with_known_words(reply.data) if reply.status == 400 else reply.data
    return web.Response(status=reply.status, body=data, headers=headers)


async def _relay_events(
    context: RequestContext, stream: AsyncStream, first: Reply
) -> web.StreamResponse:
    response = await context.start_stream(first.content_type, first.status)
    context.has_output = True
    last, is_silent = first.data, False

    async def keep_alive() -> None:
        """It may be preempted for longer than a proxy puts up with silence."""
        nonlocal is_silent
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(generation.KEEP_ALIVE_S)
                if is_silent and (not last or last.endswith(_EVENT_ENDS)):
                    await response.write(WAITING.encode())
                is_silent = True

    await response.write(first.data)
    keeping = asyncio.create_task(keep_alive())
    try:
        while piece := await stream.read():
            if piece.reply and piece.reply.data:
                last, is_silent = piece.reply.data, False
                await response.write(last)
    finally:
        keeping.cancel()
    return response


def _with_known_words(data: bytes) -> bytes:
    """LangChain does not know any server's own words for a prompt that is too long."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        body = json.loads(data[:_MAX_ERROR_BYTES])
        error = body.get("error", body)
        if isinstance(ours := from_server(400, error["message"]), ContextExceeded):
            error |= {"code": ours.code, "message": ours.message}
            return json.dumps(body).encode()
    return data


def checked(reply: Reply | None) -> Reply:
    if reply is None or not 200 <= reply.status <= 599 or not reply.content_type.isprintable():
        raise ApiError(502, "bad_reply", "the model's server gave no valid HTTP reply")
    return reply
