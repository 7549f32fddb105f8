"""Slow work on prompts, done off the loop in a fair order.

Jobs are sorted into lanes by size, and each lane runs one thread at a time. So a short prompt never
waits behind a huge one. Within a lane the most urgent job goes first, and then that of the tenant
which has had the least work done for its weight.

Size says little about the time that a grammar takes to compile. So jobs that compile one have lanes
of their own, run one by one, and are charged for the time that they took.
"""

import asyncio
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

from baton.fair_queue import FairQueue, Flow
from baton.threads import off_loop, settle

T = TypeVar("T")

BYTES_PER_TOKEN = 4

_LANE_TOKENS = (2_048, 32_768)  # the largest jobs of each lane but the last
# Small jobs share a thread, which costs as much to start as one of them does to run.
_BATCH_TOKENS = 4_096
_BATCH_JOBS = 32
_TOKENS_PER_S = 1_000_000  # about the speed of tokenizing


class Share(NamedTuple):
    """Whose work it is, and how it ranks."""

    tenant: str = ""
    weight: float = 1.0
    urgency: int = 0  # lower goes first


@dataclass(slots=True, eq=False)
class Job:
    work: Callable[[], Any]  # runs on a thread
    done: Callable[["Future[Any]"], None]  # runs on the loop, with the result or the error
    share: Share
    tokens: int  # an estimate of its size
    compiles: bool = False  # a grammar


class _Lane(NamedTuple):
    size: int
    compiles: bool


class Lanes:
    def __init__(self, lane_tokens: Sequence[int] = _LANE_TOKENS) -> None:
        self._lane_tokens = lane_tokens
        self._queues = defaultdict[_Lane, _JobQueue](_JobQueue)
        self._tasks: dict[_Lane, asyncio.Task[None]] = {}

    def lane_of(self, tokens: int) -> int:
        return bisect_left(self._lane_tokens, tokens)

    def add(self, job: Job) -> None:
        lane = self._lane(job)
        self._queues[lane].add(job)
        if lane not in self._tasks:
            self._tasks[lane] = asyncio.create_task(self._drain(lane))

    def discard(self, job: Job) -> bool:
        """Whether it had yet to start, and now never will."""
        return self._queues[self._lane(job)].discard(job)

    async def run(
        self, work: Callable[[], T], share: Share, tokens: int, compiles: bool = False
    ) -> T:
        """Waits for one job. A caller that is cancelled gives up its place."""
        outcomes: asyncio.Queue[Future[T]] = asyncio.Queue()
        self.add(job := Job(work, outcomes.put_nowait, share, tokens, compiles))
        try:
            return (await outcomes.get()).result()
        finally:
            self.discard(job)

    async def wait_idle(self, timeout_s: float) -> None:
        """Waits for the lanes that are busy now to be empty."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()), timeout=timeout_s)

    def _lane(self, job: Job) -> _Lane:
        return _Lane(self.lane_of(job.tokens), job.compiles)

    async def _drain(self, lane: _Lane) -> None:
        queue = self._queues[lane]
        try:
            while jobs := queue.pop_batch(1 if lane.compiles else _BATCH_JOBS):
                start_s = time.monotonic()
                outcomes = await off_loop(partial(_run_all, jobs))
                if lane.compiles:
                    queue.charge(jobs[0].share, (time.monotonic() - start_s) * _TOKENS_PER_S)
                for job, outcome in zip(jobs, outcomes, strict=True):
                    job.done(outcome)
        finally:
            del self._tasks[lane]


def _run_all(jobs: Sequence[Job]) -> "list[Future[Any]]":
    return [settle(Future(), job.work) for job in jobs]


class _JobQueue:
    def __init__(self) -> None:
        self._places: dict[Job, tuple[int, Flow]] = {}
        self._queue = FairQueue[Job](key=lambda job: self._places[job][0])
        self._flows: dict[tuple[str, int], Flow] = {}
        self._serials = count()

    def add(self, job: Job) -> None:
        (tenant, _, urgency), serial = job.share, next(self._serials)
        if (flow := self._flows.get((tenant, urgency))) is None:
            # It starts level with the next, so being idle banks no credit.
            peers = self._queue.in_order.irange_key((urgency, 0, 0), (urgency + 1, -1, 0))
            served = next((peer.served for peer in peers), 0)
            flow = self._flows[tenant, urgency] = Flow(urgency, serial, served)
        self._places[job] = (serial, flow)
        self._queue.add(flow, job)

    def discard(self, job: Job) -> bool:
        if job not in self._places:
            return False
        _, flow = self._places[job]
        self._queue.remove(flow, job)
        del self._places[job]
        if flow not in self._queue.by_flow:
            del self._flows[job.share.tenant, flow.urgency]
        return True

    def charge(self, share: Share, tokens: float) -> None:
        if flow := self._flows.get((share.tenant, share.urgency)):
            flow.served += tokens / share.weight

    def pop_batch(self, most_jobs: int) -> list[Job]:
        jobs: list[Job] = []
        tokens = 0
        while tokens < _BATCH_TOKENS and len(jobs) < most_jobs and (job := self._queue.first()):
            self.charge(job.share, job.tokens)
            self.discard(job)
            jobs.append(job)
            tokens += job.tokens
        return jobs
