"""Answers a request with tokens from the scheduler, whole or as they come."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, TypeVar

from aiohttp import web

from baton.client import Answer
from baton.gateway.http.context import RequestContext
from baton.gateway.http.sse import EVENT_STREAM, dumps
from baton.gateway.openai.serializers import Serializer
from baton.gateway.text.streams import DetokenizedStream, TextStream

T = TypeVar("T")

KEEP_ALIVE_S = 10.0

_MAX_UNSENT_BYTES = 2**16


async def generate_full(
    context: RequestContext, streams: Sequence[TextStream], serializer: Serializer
) -> web.Response:
    answers = await _gather([stream.result() for stream in streams])
    return context.json(serializer.full_response(answers) | {"trace_id": context.trace_id})


async def generate_stream(
    context: RequestContext, streams: Sequence[TextStream], serializer: Serializer
) -> web.StreamResponse:
    for stream in streams:
        await stream.accepted()
    events = _EventWriter(context)
    keep_alive = asyncio.create_task(events.keep_alive())
    try:
        answers = await _gather([_relay(s, i, serializer, events) for i, s in enumerate(streams)])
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

    async def send(self, events: str) -> None:
        self._silent, self._context.has_output = False, True
        await self._write(events)

    def sender(self, before: str, after: str) -> Callable[[str], bool]:
        """Sends a text between these at once, and says whether there is room for more.

        This is the path of most events, so it goes past aiohttp. The head must have been sent.
        """
        transport, response = self._context.request.transport, self._context.response
        assert response is not None
        chunked = "Transfer-Encoding" in response.headers  # HTTP/1.0 has no chunks

        def send_now(text: str) -> bool:
            if transport is None or transport.is_closing():
                return False
            self._silent = False
            data = f"{before}{quoted(text)}{after}"  # all ASCII, so its length is that of its bytes
            transport.write((f"{len(data):x}\r\n{data}\r\n" if chunked else data).encode())
            return transport.get_write_buffer_size() < _MAX_UNSENT_BYTES

        return send_now

    async def keep_alive(self) -> None:
        """A request may wait or be preempted for longer than a proxy puts up with silence."""
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                if self._silent:
                    await self._write(": waiting\n\n")
                self._silent = True

    async def _write(self, text: str) -> None:
        response = await self._context.start_stream(EVENT_STREAM)
        await response.write(text.encode())
        await self._context.request.writer.drain()


async def _relay(
    stream: TextStream, index: int, serializer: Serializer, events: _EventWriter
) -> Answer:
    """A caller that reads slowly holds up `send`, and so the scheduler pauses its answer."""
    first, write_logprobs = serializer.first_event(index), serializer.logprobs_writer()
    while piece := await stream.read():
        if piece.text or piece.logprobs:
            logprobs = dumps(write_logprobs(piece.logprobs)) if piece.logprobs else "null"
            await events.send(first + serializer.text_event(index, piece.text, logprobs))
            first = ""
            if isinstance(stream, DetokenizedStream) and not serializer.has_logprobs:
                await stream.pipe_text(events.sender(*serializer.around_text(index)))
    answer = await stream.result()
    await events.send(first + serializer.last_event(index, answer.finish_reason))
    return answer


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
