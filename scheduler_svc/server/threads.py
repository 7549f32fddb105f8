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

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # how a panic in the tokenizer's Rust arrives
            future.set_exception(RuntimeError(type(error).__name__))

    threading.Thread(target=run, name="baton-text", daemon=True).start()
    return await asyncio.wrap_future(future)
