"""The lines of one batch that this gateway has leased, and their results until they are stored."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from baton.gateway.batches.records import Line, Result
from baton.gateway.batches.store import batches, lines
from baton.gateway.batches.store.lines import LINE_OVERHEAD_BYTES, PAGE_BYTES, PAGE_LINES, Exchange
from baton.gateway.storage.database import Database
from baton.gateway.storage.errors import DatabaseUnavailable

SAVE_S = 0.25  # how long a result waits for others to share its transaction

EMPTY_S = 1.0  # how soon it looks again when other gateways have leased all that is left


class LeasedLines:
    def __init__(
        self,
        batch_id: str,
        database: Database,
        room_bytes: Callable[[], int],
        on_lines: Callable[[], None],
    ) -> None:
        """`on_lines` is called when an empty queue gets some."""
        self.queue: deque[Line] = deque()  # of those that are not running
        self.held_bytes = 0  # of the lines that have no result, and of the results
        self._batch_id, self._database = batch_id, database
        self._room_bytes, self._on_lines = room_bytes, on_lines
        self._wanted = 0  # the queue is refilled to twice this when it is shorter than this
        self._leased_s: dict[int, float] = {}  # by number, when each lease was last renewed
        self._results: list[Result] = []
        self._released: list[int] = []
        self._empty_s = -math.inf
        self._is_stopping = False
        self._woken = asyncio.Event()

    def want(self, count: int) -> None:
        """With 0 it gives back its queue, since another gateway may be able to run that."""
        self._wanted = count
        while self.queue and not count:
            line = self.queue.pop()
            self.held_bytes -= _size_bytes(line)
            del self._leased_s[line.number]
            self._released.append(line.number)
        if self._lacking():
            self._woken.set()

    def finish(self, line: Line, result: Result) -> None:
        self.held_bytes += len(result.data) - _size_bytes(line)
        self._results.append(result)

    def stop(self) -> None:
        self._is_stopping = True
        self._woken.set()

    async def keep_exchanging(self) -> None:
        """Until the batch is no longer in progress, or after `stop` until no result is unsaved."""
        while self._results or not self._is_stopping:
            self._woken.clear()
            try:
                if not await self._exchange(self._next_offer()):
                    return
            except DatabaseUnavailable:
                await asyncio.sleep(SAVE_S)
            if not self._has_a_page_of_results():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(SAVE_S):
                        await self._woken.wait()

    async def give_back(self) -> None:
        """Stores the results, and lets other gateways have the rest at once."""
        answered = {result.number for result in self._results}
        released = [*self._released, *(self._leased_s.keys() - answered)]
        with contextlib.suppress(DatabaseUnavailable):  # then the leases run out
            await self._exchange(Exchange(self._results[:], released=released))

    def _lacking(self) -> int:
        if len(self.queue) >= self._wanted or time.monotonic() < self._empty_s + EMPTY_S:
            return 0
        return min(2 * self._wanted - len(self.queue), PAGE_LINES) if self._room_bytes() > 0 else 0

    def _has_a_page_of_results(self) -> bool:
        size_bytes = sum(len(result.data) for result in self._results)
        return len(self._results) >= PAGE_LINES or size_bytes >= PAGE_BYTES

    def _next_offer(self) -> Exchange:
        sizes = ((result.number, len(result.data)) for result in self._results[:PAGE_LINES])
        results = self._results[: len(lines.within(sizes, PAGE_BYTES))]
        old_s = time.monotonic() - batches.LEASE_S / 3
        renewed = [number for number, at_s in self._leased_s.items() if at_s < old_s]
        wanted_bytes = min(self._room_bytes(), 4 * PAGE_BYTES)
        return Exchange(results, renewed, self._released[:], self._lacking(), wanted_bytes)

    async def _exchange(self, offer: Exchange) -> bool:
        """After a failure it may have been committed, and making the offer again does no harm."""
        if not (offer.results or offer.renewed or offer.released or offer.wanted_lines):
            return True
        now_s = time.monotonic()
        work = partial(lines.exchange, batch_id=self._batch_id, offer=offer)
        if (leased := await self._database.write(work)) is None:
            return False
        del self._results[: len(offer.results)], self._released[: len(offer.released)]
        self._leased_s.update({n: now_s for n in offer.renewed if n in self._leased_s})
        for result in offer.results:
            self.held_bytes -= len(result.data)
            del self._leased_s[result.number]
        if offer.wanted_lines and not leased:
            self._empty_s = now_s
        self._add(leased, now_s)
        return True

    def _add(self, leased: list[Line], now_s: float) -> None:
        if leased and not self.queue:
            self._on_lines()
        for line in leased:
            if line.number not in self._leased_s:  # or else its lease had run out meanwhile
                self.queue.append(line)
                self.held_bytes += _size_bytes(line)
            self._leased_s[line.number] = now_s


def _size_bytes(line: Line) -> int:
    return len(line.body) + LINE_OVERHEAD_BYTES
