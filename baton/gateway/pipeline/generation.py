"""Answers a request with tokens from the scheduler, whole or as they come."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, TypeVar

from aiohttp import web

from baton.gateway.http.context import BaseContext, RequestContext
from baton.gateway.pipeline.api import Outcome, Serializer
from baton.gateway.text.streams import AnswerStream, DetokenizedStream, ParsedStream
from baton.net.protocol import EVENT_STREAM

T = TypeVar("T")

KEEP_ALIVE_S = 10.0

_MAX_UNSENT_BYTES = 2**16


async def generate_full(
    context: BaseContext, streams: Sequence[AnswerStream], serializer: Serializer
) -> web.Response:
    answers = await _gather([stream.result() for stream in streams])
    await serializer.save(answers)
    return context.json(serializer.full_response(answers) | {"trace_id": context.trace_id})


async def generate_stream(
    context: RequestContext, streams: Sequence[AnswerStream], serializer: Serializer, *, pipes: bool
) -> web.StreamResponse:
    """With `pipes`, tokens are written as they arrive. It is not for answers with logprobs."""
    context.error_event = serializer.error_event
    for stream in streams:
        await stream.accepted()
    events = _EventWriter(context)
    keep_alive = asyncio.create_task(events.keep_alive(serializer))
    try:
        jobs = [_relay(s, i, serializer, events, pipes) for i, s in enumerate(streams)]
        answers = await _gather(jobs)
        await serializer.save(answers)
    finally:
        keep_alive.cancel()
    await events.send(serializer.closing_events(answers))
    assert context.response is not None
    return context.response


class _EventWriter:
    """The head waits for the first event, so that a request shed from the queue gets a real 429."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context
        self._silent = True

    @property
    def has_head(self) -> bool:
        return self._context.has_output

    async def send(self, events: str) -> None:
        if events:
            self._silent, self._context.has_output = False, True
            await self._write(events)

    def sender(self, around: tuple[str, str] | None = None) -> Callable[[str], bool]:
        """Sends events, or a text with these `around` it, and says if there is room for more.

        This is the path of most events, so it goes past aiohttp. The head must have been sent.
        """
        transport, response = self._context.request.transport, self._context.response
        assert response is not None
        chunked = "Transfer-Encoding" in response.headers  # HTTP/1.0 has no chunks
        before, after = around or ("", "")

        def send_now(text: str) -> bool:
            if transport is None or transport.is_closing():
                return False
            if data := (f"{before}{quoted(text)}{after}" if around else text).encode():
                self._silent = False
                transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
            return transport.get_write_buffer_size() < _MAX_UNSENT_BYTES

        return send_now

    async def keep_alive(self, serializer: Serializer) -> None:
        """A request may wait or be preempted for longer than a proxy puts up with silence."""
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                if self._silent:
                    await self._write(serializer.keep_alive_event())
                self._silent = True

    async def _write(self, text: str) -> None:
        response = await self._context.start_stream(EVENT_STREAM)
        await response.write(text.encode())
        await self._context.request.writer.drain()


async def _relay(
    stream: AnswerStream, index: int, serializer: Serializer, events: _EventWriter, pipes: bool
) -> Outcome:
    """A caller that reads slowly holds up `send`, and so the scheduler pauses its answer."""
    has_begun = False
    while chunk := await stream.read():
        if chunk.parts or chunk.logprobs:
            first = "" if has_begun else serializer.first_event(index, stream.prompt_tokens)
            has_begun = True
            await events.send(first + serializer.part_events(index, *chunk))
            if pipes and isinstance(stream, DetokenizedStream) and events.has_head:
                await _pipe(stream, index, serializer, events)
    outcome = await stream.result()
    first = "" if has_begun else serializer.first_event(index, outcome.usage.prompt_tokens)
    await events.send(first + serializer.last_event(index, outcome))
    return outcome


async def _pipe(
    stream: DetokenizedStream, index: int, serializer: Serializer, events: _EventWriter
) -> None:
    if not isinstance(stream, ParsedStream) and (around := serializer.around_text(index)):
        await stream.pipe_text(events.sender(around))
    else:
        send = events.sender()
        await stream.pipe_parts(lambda parts: send(serializer.part_events(index, parts, ())))


async def _gather(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """The first to fail ends the others."""
    if len(jobs) == 1:
        return [await jobs[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
