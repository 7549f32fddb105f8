"""Sends a request as it is to a server that Baton schedules, and brings its reply back."""

from typing import Any

from aiohttp import web

from baton.client import AsyncStream, Passthrough, Reply, RequestOptions
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import RETRY_AFTER_S, ApiError
from baton.gateway.http.fields import Json, is_list_of
from baton.gateway.http.json_body import serialize
from baton.gateway.http.scheduling import BATON_FIELDS
from baton.gateway.http.sse import EVENT_STREAM
from baton.net.protocol import INT32_MAX

# What an image costs depends on the model, and hardly on the size of its file.
MEDIA_TOKENS = 1024

_BYTES_PER_TOKEN = 4
_MEDIA = ("image_url", "image_embeds", "input_audio", "audio_url", "video_url", "file")
_PROMPT_FIELDS = ("messages", "prompt", "suffix", "tools", "functions", "documents")


def as_passthrough(path: str, body: Json) -> RequestOptions:
    """Only the server knows what is valid, so a field that makes no sense counts for nothing."""
    try:
        data = serialize(body, (name for name in body if name not in BATON_FIELDS))
        estimate = sum(_tokens(body[name]) for name in _PROMPT_FIELDS if name in body)
    except (ValueError, RecursionError):
        message = "the body has a number that is not finite, half a character, or too many levels"
        raise ApiError(400, "invalid_json", message) from None
    return {"passthrough": Passthrough(path, data, estimate), "max_tokens": _output_tokens(body)}


async def relay_reply(context: RequestContext, stream: AsyncStream) -> web.StreamResponse:
    first = await stream.read()
    reply = _checked(first.reply if first else None)
    if not reply.content_type.startswith(EVENT_STREAM):
        # Held back until it is whole, so that one that is cut off gets an error's status.
        reply = _checked((await stream.result()).reply)
        if context.response is not None:  # a head was sent while it waited for the model to join
            status = reply.status if reply.status >= 400 else 502
            raise ApiError(status, "server_reply", reply.data.decode(errors="replace"))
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


def _checked(reply: Reply | None) -> Reply:
    if reply is None or not 200 <= reply.status <= 599 or not reply.content_type.isprintable():
        raise ApiError(502, "bad_reply", "the model's server gave no valid HTTP reply")
    return reply


def _tokens(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode()) // _BYTES_PER_TOKEN + 1
    if isinstance(value, dict):
        if value.get("type") in _MEDIA:
            return MEDIA_TOKENS
        return len(value) + sum(map(_tokens, value.values()))
    return sum(map(_tokens, value)) if isinstance(value, list) else 1


def _output_tokens(body: Json) -> int | None:
    """Of all choices together."""
    each = _count(body.get("max_completion_tokens")) or _count(body.get("max_tokens"))
    prompt = body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and not is_list_of(int, prompt) else 1
    return each and min(each * prompts * (_count(body.get("n")) or 1), INT32_MAX)


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
