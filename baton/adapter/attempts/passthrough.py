"""Runs a Passthrough: the body goes to the server, and its reply comes back intact."""

import json
from contextlib import suppress

from baton.adapter.attempts.attempt import Attempt
from baton.adapter.dialects import Dialect, kv_transfer
from baton.adapter.dialects.base import CHAT, COMPLETIONS
from baton.adapter.http.client import MAX_REPLY_BYTES, Response, encode
from baton.adapter.http.errors import RequestRejected, ServerError, from_status
from baton.adapter.http.sse import EventReader, Json, error_in
from baton.adapter.settings import EngineSettings
from baton.net.protocol import INT32_MAX
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb


def body_of(place: pb.Place, dialect: Dialect) -> tuple[Json, bool]:
    """The body, and whether it had to be changed to name the model that the scheduler chose."""
    request = place.passthrough
    if request.path not in (CHAT, COMPLETIONS):
        raise RequestRejected(f"passthrough.path must be {CHAT} or {COMPLETIONS}")
    try:
        body = json.loads(request.body)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise RequestRejected("passthrough.body must be a JSON object")
    if body.get(kv_transfer.FIELD):  # it would have the server read KV from wherever it says
        raise RequestRejected(f"passthrough.body must not have {kv_transfer.FIELD}")
    model = dialect.adapter_model(place.adapter) if place.adapter else dialect.model
    return body | {"model": model}, model != body.get("model")


async def relay(attempt: Attempt, dialect: Dialect, settings: EngineSettings) -> None:
    request = attempt.place.passthrough
    body, changed = body_of(attempt.place, dialect)
    if attempt.kv_transfer:
        body[kv_transfer.FIELD], changed = attempt.kv_transfer, True
    streamed = bool(body.get("stream"))
    if not streamed:
        attempt.pulled()  # nothing will show it until the answer is complete
    async with dialect.server.open(
        request.path,
        encode(body) if changed else request.body,
        settings.silence_timeout_s if streamed else settings.reply_timeout_s,
        attempt.trace_context,
    ) as response:
        if response.status == 200 and response.is_stream:
            await _relay_stream(attempt, response)
            return
        reply = await response.whole()
    if reply.status != 200:
        raise from_status(reply.status, reply.data, reply)
    counter = _UsageCounter()
    with suppress(ValueError, AttributeError):
        counter.read_usage(json.loads(reply.data))
    attempt.relay(reply, counter.output_tokens, counter.prompt_tokens)


async def _relay_stream(attempt: Attempt, response: Response) -> None:
    """Holds back all that comes before real output, since until then it can start again."""
    reader, counter, held = EventReader(), _UsageCounter(), bytearray()
    while data := await response.read():
        if attempt.has_output:
            with suppress(ValueError, AttributeError, TypeError):  # counts must not cut it off
                counter.read(reader.feed(data))
            attempt.relay(common_pb2.Reply(data=data), counter.output_tokens, counter.prompt_tokens)
            continue
        held += data
        counter.read(reader.feed(data))
        error = counter.error
        if error and not counter.has_output and not isinstance(error, RequestRejected):
            raise error
        if counter.has_output or error or len(held) > MAX_REPLY_BYTES // 2:
            attempt.relay(response.reply(bytes(held)), counter.output_tokens, counter.prompt_tokens)
    if not attempt.has_output:
        raise ServerError("the server's stream ended before it had any output")


class _UsageCounter:
    """Counts an event with output as one token, unless the server gives better."""

    def __init__(self) -> None:
        self.output_tokens = self.prompt_tokens = 0
        self.has_output = False
        self.error: ServerError | None = None

    def read(self, events: list[Json]) -> None:
        for event in events:
            self.error = self.error or error_in(event)
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                wrote = choice.get("text") or any(delta[key] for key in delta if key != "role")
                self.output_tokens += len(choice.get("token_ids") or ()) or bool(wrote)
                self.has_output |= bool(wrote or choice.get("finish_reason"))
            self.read_usage(event)

    def read_usage(self, message: Json) -> None:
        usage = message.get("usage") or {}
        self.output_tokens = _count(usage.get("completion_tokens")) or self.output_tokens
        self.prompt_tokens = _count(usage.get("prompt_tokens")) or self.prompt_tokens


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value <= INT32_MAX else 0
