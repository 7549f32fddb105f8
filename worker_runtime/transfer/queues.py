"""Keeps the copies of one prompt in order, so that no block of it is fetched twice."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from baton.v1 import worker_pb2 as pb


@dataclass(slots=True)
class _Queue:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    members: int = 0
    closed: bool = False  # to prefetches


class CopyQueues:
    """There is one for each attempt on a source, for as long as anything is copied from it."""

    def __init__(self) -> None:
        self._queues: dict[tuple[str, int], _Queue] = {}

    @contextlib.asynccontextmanager
    async def acquire(self, order: pb.Prefetch | pb.Pull) -> AsyncIterator[bool]:
        """Waits for the copies ordered before, and says whether this one is still worth making.

        A prefetch is not, once one has failed, or once the pull has come and will fetch it all.
        """
        key = (order.source_address, order.source_attempt)
        queue = self._queues.setdefault(key, _Queue())
        is_pull = isinstance(order, pb.Pull)
        queue.members += 1
        queue.closed |= is_pull
        try:
            async with queue.lock:
                yield is_pull or not queue.closed
        except BaseException:
            queue.closed = True
            raise
        finally:
            queue.members -= 1
            if not queue.members:
                del self._queues[key]
