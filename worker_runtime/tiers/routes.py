"""Takes copies in turn on each route, so that none waits for a copy that goes another way."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from baton.v1 import worker_pb2 as pb
from worker_runtime.transfer.puller import SourceLost

MAX_SOURCES = 4  # other workers that are read at once, for each tier


@dataclass(slots=True)
class _Queue:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    members: int = 0
    loss: SourceLost | None = None  # the latest


class Routes:
    """A *route* is a source and a tier. Lives on the network loop."""

    def __init__(self) -> None:
        self._queues: defaultdict[tuple[str, int], _Queue] = defaultdict(_Queue)
        self._sources = {to: asyncio.Semaphore(MAX_SOURCES) for to in pb.Tier.values()}

    @contextlib.asynccontextmanager
    async def turn(self, order: pb.CopyBlocks) -> AsyncIterator[None]:
        """When a source is lost, the copies that wait for it fail too, and do not each time out."""
        route = order.source_address, order.to
        queue = self._queues[route]
        earlier_loss = queue.loss
        queue.members += 1
        try:
            async with queue.lock:
                if queue.loss and queue.loss is not earlier_loss:
                    raise queue.loss
                async with self._sources[order.to] if route[0] else contextlib.nullcontext():
                    yield
        except SourceLost as loss:
            queue.loss = loss
            raise
        finally:
            queue.members -= 1
            if not queue.members:
                del self._queues[route]
