"""Keeps slow work off the loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def off_loop(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, it waits for no pool and does not hold up the process's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    threading.Thread(target=settle, args=(future, work), name="baton-text", daemon=True).start()
    return await asyncio.wrap_future(future)


def settle(future: "Future[T]", work: Callable[[], T]) -> "Future[T]":
    """Does the work, and gives the future its result or its error."""
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    except BaseException as error:  # how a panic in the tokenizer's Rust arrives
        future.set_exception(RuntimeError(type(error).__name__))
    try:
        return future
    finally:
        del future  # an error's traceback holds this frame, and so would hold itself
