"""Counts the live requests, of which there may be too many to go through in one loop turn."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from time import monotonic, thread_time
from typing import TypeVar

from scheduler_svc.core.states import WAITING
from scheduler_svc.server.desk import Desk
from scheduler_svc.server.insight.labels import OTHER
from scheduler_svc.server.insight.limits import MAX_FLOWS
from scheduler_svc.server.job import Job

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


class Census:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._counting = asyncio.Lock()
        self._counts: dict[Group, Count] = {}
        self._good_until_s = -inf

    async def take(self) -> dict[Group, Count]:
        """The longer a count took, the longer it is reused, however often it is asked for."""
        async with self._counting:
            if monotonic() >= self._good_until_s:
                counts: dict[Group, Count] = {}
                spent_s = 0.0
                async for jobs in in_slices(list(self._desk.live())):
                    began_s = thread_time()
                    _count(jobs, counts)
                    spent_s += thread_time() - began_s
                self._counts, self._good_until_s = counts, monotonic() + spent_s / _MOST_CPU_SHARE
            return self._counts


def _count(jobs: Sequence[Job], counts: dict[Group, Count]) -> None:
    for job in jobs:
        if job.ending is not None:
            continue
        group: Group = (job.model.name if job.model else None, job.ask.priority, job.ask.tenant)
        if (count := counts.get(group)) is None:
            group = group if len(counts) < MAX_FLOWS else (group[0], None, OTHER)
            count = counts.setdefault(group, Count())
        since_s = _waiting_since_s(job)
        if since_s is None:
            count.running += 1
        else:
            count.waiting += 1
            count.since_s = min(count.since_s, since_s)


def _waiting_since_s(job: Job) -> float | None:
    """An answer whose client is not reading waits for no room."""
    request = job.request
    if request and (request.state not in WAITING or job.held):
        return None
    if not (request and request.started):
        return job.arrival_s
    waits = takewhile(lambda record: record.state in WAITING, reversed(request.history))
    return min((record.at_s for record in waits), default=job.arrival_s)
