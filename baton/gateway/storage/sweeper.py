"""Deletes what has expired, in the background."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from baton.gateway.storage.database import Database
from baton.gateway.storage.errors import DatabaseUnavailable

log = logging.getLogger(__name__)

SWEEP_S = 10.0
# After it has deleted. At a tenant's limit each new response makes one due, so it would never stop.
REST_S = 1.0

#: Deletes some of what is due. False: nothing was.
Sweep = Callable[[], Awaitable[bool]]


class Sweeper:
    """Every gateway has one, and they may do the same work at once."""

    def __init__(self, database: Database, sweeps: Sequence[Sweep]) -> None:
        self._database = database
        self._sweeps = sweeps
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """For after a user has deleted something."""
        self._woken.set()

    async def run(self) -> None:
        await self._database.wait_until_made()
        while True:
            was_woken = self._woken.is_set()
            self._woken.clear()
            found = [await _try(sweep) for sweep in self._sweeps]
            if was_woken or any(found):
                await self._database.erase_deleted()
                await asyncio.sleep(min(REST_S, SWEEP_S))
            if not any(found):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(SWEEP_S):
                        await self._woken.wait()


async def _try(sweep: Sweep) -> bool:
    try:
        return await sweep()
    except DatabaseUnavailable:
        return False
    except Exception:
        log.exception("expired data could not be deleted")
        return False
