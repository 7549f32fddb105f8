"""Brings a server's reply to a passthrough back as it is."""

from aiohttp import web

from baton.client import AsyncStream, Reply
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import RETRY_AFTER_S, ApiError, from_server
from baton.gateway.http.sse import EVENT_STREAM


async def relay_reply(context: RequestContext, stream: AsyncStream) -> web.StreamResponse:
    first = await stream.read()
    reply = checked(first.reply if first else None)
    if not reply.content_type.startswith(EVENT_STREAM):
        # Held back until it is whole, so that one that is cut off gets an error's status.
        reply = checked((await stream.result()).reply)
        if context.response is not None:  # a head was sent while it waited for the model to join
            raise from_server(reply.status, reply.data.decode(errors="replace"))
        headers = context.headers() | {"Content-Type": reply.content_type or "application/json"}
        if reply.status in (429, 503):
            headers["Retry-After"] = f"{RETRY_AFTER_S:.0f}"
        return web.Response(status=reply.status, body=reply.data, headers=headers)
    response = await context.start_stream(reply.content_type, reply.status)
    context.has_output = True
    await response.write(reply.data)
    while piece := await stream.read():
        if piece.reply:
            await response.write(piece.reply.data)
    return response


def checked(reply: Reply | None) -> Reply:
    if reply is None or not 200 <= reply.status <= 599 or not reply.content_type.isprintable():
        raise ApiError(502, "bad_reply", "the model's server gave no valid HTTP reply")
    return reply
