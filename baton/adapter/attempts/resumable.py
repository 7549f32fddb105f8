"""Runs a Passthrough that is `resumable`: the server renders it, continues it and parses it."""

import hashlib
from contextlib import aclosing

from baton.adapter.attempts.attempt import Attempt
from baton.adapter.attempts.bodies import body_of
from baton.adapter.dialects import Dialect
from baton.adapter.dialects.base import CHAT, cached_tokens_in
from baton.adapter.http.errors import RequestRejected
from baton.adapter.http.sse import Json
from baton.adapter.rendering.replies import ReplyWriter, StreamWriter, WholeWriter, usage_of
from baton.adapter.rendering.routes import RenderedChat
from baton.net.resumable import obstacle
from baton.v1 import worker_pb2 as pb


async def relay(attempt: Attempt, dialect: Dialect) -> None:
    chat, earlier = await _render(attempt, dialect), list(attempt.place.token_ids)
    if await chat.has_ended(earlier):  # its last piece was sent, and the word of its end was lost
        return
    kind = StreamWriter if chat.body.get("stream") else WholeWriter
    writer: ReplyWriter = kind(chat, _name(attempt.place), earlier)
    written = len(earlier)
    steps = chat.generate(earlier, attempt.kv_transfer, parsed=writer.wants_parsed)
    async with aclosing(steps):
        async for step in steps:
            written += len(step.token_ids)
            if step.usage is not None:
                step = step._replace(usage=_usage(attempt, step.usage, len(chat.prompt), written))
            if piece := await writer.write(step):
                if not attempt.has_output:
                    piece.status, piece.content_type = 200, writer.content_type
                attempt.relay(piece, written, len(chat.prompt))


async def prefill_body(attempt: Attempt, dialect: Dialect) -> Json:
    """A completion of the same tokens, which leaves the same KV."""
    chat = await _render(attempt, dialect)
    body = {"model": chat.body["model"], "prompt": [*chat.prompt, *attempt.place.token_ids]}
    return body | dialect.salt_field(chat.request["cache_salt"])


async def _render(attempt: Attempt, dialect: Dialect) -> RenderedChat:
    place = attempt.place
    body, _ = body_of(place, dialect)
    if place.passthrough.path != CHAT:
        raise RequestRejected(f"a passthrough that is resumable must be for {CHAT}")
    if cause := obstacle(body):
        raise RequestRejected(f"a passthrough with {cause} is not resumable")
    if body.get("seed") is None and place.HasField("sampling") and not place.any_seed:
        body["seed"] = place.sampling.seed
    return await RenderedChat.render(dialect.server, body, attempt.trace_context)


def _name(place: pb.Place) -> str:
    """For the reply's ids. It is the same in each attempt, and another if an id is used again."""
    named = f"{place.request_id}\n{place.sampling.seed}\n".encode()
    return hashlib.sha256(named + place.passthrough.body).hexdigest()[:32]


def _usage(attempt: Attempt, usage: Json, prompt_tokens: int, output_tokens: int) -> Json:
    """The server counts a resumed answer as part of the prompt."""
    cached = cached_tokens_in({"usage": usage})
    usage = usage | usage_of(prompt_tokens, output_tokens)
    if isinstance(cached, int):
        attempt.cached(cached := min(cached, prompt_tokens))
        shown = 0 if attempt.place.hide_cached_tokens else cached
        usage["prompt_tokens_details"] = {"cached_tokens": shown}
    return usage
