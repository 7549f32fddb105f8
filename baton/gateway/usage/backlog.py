"""Usage that has been collected, and waits for the database."""

import asyncio
import logging
from collections import deque
from functools import partial
from itertools import islice

from baton.gateway.storage.database import Database
from baton.gateway.usage import store
from baton.gateway.usage.records import Part, Total
from baton.v1.usage_pb2 import CollectUsageResponse

log = logging.getLogger(__name__)

MAX_TOTALS = 131_072
MAX_PARTS_BYTES = 2**25

_WRITE_ROWS = 500


class Backlog:
    def __init__(self, database: Database) -> None:
        self.changed = asyncio.Event()
        self._database = database
        self._totals: dict[tuple[str, ...], Total] = {}
        self._parts: deque[Part] = deque()
        self._parts_bytes = 0
        self._drops_parts = False
        self._writing = asyncio.Lock()

    def __bool__(self) -> bool:
        return bool(self._totals or self._parts)

    @property
    def is_full(self) -> bool:
        """More should then be left with the schedulers."""
        return len(self._totals) >= MAX_TOTALS

    def add(self, page: CollectUsageResponse) -> None:
        for message in page.totals:
            total = Total.read(page.instance, message)
            self._totals[total.id] = max(total, self._totals.get(total.id, total))
        for part in (Part.read(page.instance, each) for each in page.parts):
            if self._parts_bytes + part.size_bytes <= MAX_PARTS_BYTES:
                self._parts.append(part)
                self._parts_bytes += part.size_bytes
            elif not self._drops_parts:
                self._drops_parts = True
                log.warning("too much usage waits for the database, so some may be counted twice")
        if self:
            self.changed.set()

    async def write(self) -> None:
        """Stores what it has now. Raises DatabaseUnavailable, and then keeps the rest."""
        async with self._writing:
            totals, parts_left = list(self._totals.values()), len(self._parts)
            for at in range(0, len(totals), _WRITE_ROWS):
                await self._write_totals(totals[at : at + _WRITE_ROWS])
            for at in range(0, parts_left, _WRITE_ROWS):
                await self._write_parts(min(_WRITE_ROWS, parts_left - at))
            self._drops_parts = False

    async def _write_totals(self, totals: list[Total]) -> None:
        await self._database.write(partial(store.add_totals, totals))
        for total in totals:
            if self._totals[total.id] == total:  # or it has grown meanwhile
                del self._totals[total.id]

    async def _write_parts(self, count: int) -> None:
        await self._database.write(partial(store.add_parts, list(islice(self._parts, count))))
        for _ in range(count):
            self._parts_bytes -= self._parts.popleft().size_bytes
