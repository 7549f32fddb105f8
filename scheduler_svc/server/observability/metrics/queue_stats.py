"""Counts the live requests, of which there may be too many to go through in one loop turn."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from time import monotonic, thread_time
from typing import TypeVar

from scheduler_svc.core.state.lifecycle import WAITING
from scheduler_svc.server.observability.limits import MAX_LABEL_SETS
from scheduler_svc.server.observability.metrics.labels import OTHER
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.request import ServerRequest

T = TypeVar("T")

_SLICE = 256
_MOST_CPU_SHARE = 0.02

Group = tuple[str | None, int | None, str]  # model, priority and tenant


@dataclass(slots=True)
class Count:
    waiting: int = 0
    running: int = 0
    since_s: float = inf  # when the longest of the present waits began

    def age_s(self, now_s: float) -> float:
        return max(0.0, now_s - self.since_s)


async def in_slices(items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
    for start in range(0, len(items), _SLICE):
        if start:
            await asyncio.sleep(0)
        yield items[start : start + _SLICE]


class QueueStats:
    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
        self._counting = asyncio.Lock()
        self._counts: dict[Group, Count] = {}
        self._good_until_s = -inf

    async def take(self) -> dict[Group, Count]:
        """The longer a count took, the longer it is reused, however often it is asked for."""
        async with self._counting:
            if monotonic() >= self._good_until_s:
                counts: dict[Group, Count] = {}
                spent_s = 0.0
                async for requests in in_slices(list(self._manager.live())):
                    began_s = thread_time()
                    _count(requests, counts)
                    spent_s += thread_time() - began_s
                self._counts, self._good_until_s = counts, monotonic() + spent_s / _MOST_CPU_SHARE
            return self._counts


def _count(requests: Sequence[ServerRequest], counts: dict[Group, Count]) -> None:
    for request in requests:
        if request.status is not None:
            continue
        group: Group = (
            request.model.name if request.model else None,
            request.params.priority,
            request.params.tenant,
        )
        if (count := counts.get(group)) is None:
            group = group if len(counts) < MAX_LABEL_SETS else (group[0], None, OTHER)
            count = counts.setdefault(group, Count())
        since_s = _waiting_since_s(request)
        if since_s is None:
            count.running += 1
        else:
            count.waiting += 1
            count.since_s = min(count.since_s, since_s)


def _waiting_since_s(request: ServerRequest) -> float | None:
    """An answer whose client is not reading waits for no room."""
    core_request = request.core_request
    if core_request and (core_request.state not in WAITING or request.backpressured):
        return None
    if not (core_request and core_request.started):
        return request.arrival_s
    waits = takewhile(lambda record: record.state in WAITING, reversed(core_request.history))
    return min((record.at_s for record in waits), default=request.arrival_s)
