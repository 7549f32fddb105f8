"""Reads an answer through a callback, for a reader of thousands of them.

To wake a task for a piece costs several times what a gateway then does with it.
"""

import asyncio
from collections.abc import Callable

from baton.client.aio import AsyncStream
from baton.client.results import Piece


async def pipe(stream: AsyncStream, sink: Callable[[Piece], bool]) -> None:
    """Gives each piece to `sink` as it arrives, until that returns False or the answer ends.

    Then go on with `read`, which also raises the answer's error. It is not for an answer with
    logprobs, which arrive a moment after their tokens.
    """
    state = stream._state
    over: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def deliver() -> None:
        if over.done():
            return
        try:
            piece = stream._multiplexer.take(state)  # which changes if the stream is moved
            wants_more = piece is None or sink(piece)
        except Exception as error:  # it must not end the call, which other answers share
            if not over.done():
                over.set_exception(error)
            return
        if not (over.done() or (wants_more and state.outcome is None)):
            over.set_result(None)

    usual_wake, state.wake = state.wake, deliver
    try:
        deliver()
        await over
    finally:
        state.wake = usual_wake
