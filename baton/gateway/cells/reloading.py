"""Reads the list of cells again, on SIGHUP or when its file changes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from baton.config.settings import SettingError
from baton.errors import StartupError
from baton.gateway.settings import CellSource

log = logging.getLogger(__name__)

POLL_S = 0.5


async def follow(
    source: CellSource, asked: asyncio.Event, apply: Callable[[tuple[str, ...]], None]
) -> None:
    # Nothing counts as read yet, because the file may have changed since the process started.
    read = before = None
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                await asked.wait()
        was_asked = asked.is_set()
        asked.clear()
        now = await asyncio.to_thread(_stamp, source.path)
        # A file that is still being written can be valid YAML, so wait until it is at rest.
        if was_asked or (now and now == before != read):
            read = now
            try:
                apply(await asyncio.to_thread(source.read))
            except Exception as error:  # whatever a file does, the gateway goes on
                cause = (
                    error
                    if isinstance(error, SettingError | StartupError)
                    else type(error).__name__
                )
                log.error("keeping the old cells: %s", cause)
        before = now


def _stamp(path: Path) -> tuple[int, ...] | None:
    """What changes with the contents. Links are followed, as Kubernetes swaps those."""
    with contextlib.suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            status = path.stat()
            return status.st_ino, status.st_size, status.st_ctime_ns
    return None
