"""Keeps the copies of one prompt in line, so that no block of it is fetched twice."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from baton.v1 import worker_pb2 as pb


@dataclass(slots=True)
class _Line:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    members: int = 0
    closed: bool = False  # to prefetches


class Lines:
    """There is one for each attempt on a source, for as long as anything is copied from it."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int], _Line] = {}

    @contextlib.asynccontextmanager
    async def turn(self, order: pb.Prefetch | pb.Pull) -> AsyncIterator[bool]:
        """Waits for the copies ordered before, and says whether this one is still worth making.

        A prefetch is not, once one has failed, or once the pull has come and will fetch it all.
        """
        key = (order.source_address, order.source_attempt)
        line = self._lines.setdefault(key, _Line())
        is_pull = isinstance(order, pb.Pull)
        line.members += 1
        line.closed |= is_pull
        try:
            async with line.lock:
                yield is_pull or not line.closed
        except BaseException:
            line.closed = True
            raise
        finally:
            line.members -= 1
            if not line.members:
                del self._lines[key]
