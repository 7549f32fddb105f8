"""Whether the server works."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from baton.adapter.dialects import Dialect
from baton.adapter.http.errors import ServerBusy, ServerError, ServerTimeout

POLL_S = 2.0


class HealthMonitor:
    """Reports once that the server is down. A server that returns gets a new monitor."""

    def __init__(self, dialect: Dialect, on_down: Callable[[str], None]) -> None:
        self._dialect = dialect
        self._on_down = on_down
        self._probe: asyncio.Task[bool] | None = None

    async def watch(self) -> None:
        """Returns when the server is down."""
        server = self._dialect.server
        while True:
            await asyncio.sleep(POLL_S)
            quiet = time.monotonic() - server.last_data_s > POLL_S
            if quiet and not await self._passes(self._dialect.check_health()):
                return

    async def can_generate(self) -> bool:
        """Asks the server for one token. Requests that fail together share one probe."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(
                self._passes(self._dialect.try_out(), may_be_full=True)
            )
        return await asyncio.shield(self._probe)

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()

    async def _passes(self, check: Awaitable[object], may_be_full: bool = False) -> bool:
        server, start_s = self._dialect.server, time.monotonic()
        try:
            await check
        except ServerError as error:
            slow = isinstance(error, ServerTimeout) and server.last_data_s > start_s
            full = may_be_full and isinstance(error, ServerBusy) and server.open_requests > 0
            if not (slow or full):  # either is only because it is writing other answers
                self._on_down(str(error))
                return False
        return True
