"""Answers a request with tokens from the scheduler, whole or as they come."""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from aiohttp import web

from baton.client import Answer, AsyncStream
from baton.gateway.shapes import Shape, dumps
from baton.gateway.visit import EVENT_STREAM, Visit

T = TypeVar("T")

HEARTBEAT_S = 10.0


async def answer_whole(visit: Visit, streams: Sequence[AsyncStream], shape: Shape) -> web.Response:
    answers = await _together([stream.result() for stream in streams])
    return visit.json(shape.whole(answers) | {"trace_id": visit.trace_id})


async def answer_in_events(
    visit: Visit, streams: Sequence[AsyncStream], shape: Shape
) -> web.StreamResponse:
    for stream in streams:
        await stream.accepted()
    events = _Events(visit)
    heart = asyncio.create_task(events.keep_alive())
    try:
        answers = await _together([_relay(s, i, shape, events) for i, s in enumerate(streams)])
    finally:
        heart.cancel()
    await events.send(shape.closing_events(answers))
    assert visit.response is not None
    return visit.response


class _Events:
    """The head waits for the first event, so that a request shed from the queue gets a real 429."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        self._silent = True

    async def send(self, events: str) -> None:
        self._silent, self._visit.has_output = False, True
        await self._write(events)

    async def keep_alive(self) -> None:
        """A request may wait or be preempted for longer than a proxy puts up with silence."""
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(HEARTBEAT_S)
                if self._silent:
                    await self._write(": waiting\n\n")
                self._silent = True

    async def _write(self, text: str) -> None:
        response = await self._visit.begin(EVENT_STREAM)
        await response.write(text.encode())


async def _relay(stream: AsyncStream, index: int, shape: Shape, events: _Events) -> Answer:
    """A caller that reads slowly holds up `send`, and so the scheduler pauses its answer."""
    first, write_logprobs = shape.first_event(index), shape.logprobs_writer()
    while piece := await stream.read():
        if piece.text or piece.logprobs:
            logprobs = dumps(write_logprobs(piece.logprobs)) if piece.logprobs else "null"
            await events.send(first + shape.text_event(index, piece.text, logprobs))
            first = ""
    answer = await stream.result()
    await events.send(first + shape.last_event(index, answer.finish_reason))
    return answer


async def _together(jobs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """The first to fail ends the others."""
    if len(jobs) == 1:
        return [await jobs[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
