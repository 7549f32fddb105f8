"""Whether the server works."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from baton.adapter.dialects import Dialect
from baton.adapter.errors import Busy, ServerError, Silent

POLL_S = 2.0


class Health:
    """Once the server is down, it stays so here. Its return is a new beginning."""

    def __init__(self, dialect: Dialect, on_down: Callable[[str], None]) -> None:
        self._dialect = dialect
        self._on_down = on_down
        self._trial: asyncio.Task[bool] | None = None

    async def watch(self) -> None:
        """Returns when the server is down."""
        server = self._dialect.server
        while True:
            await asyncio.sleep(POLL_S)
            quiet = time.monotonic() - server.heard_s > POLL_S
            if quiet and not await self._passes(server.fetch(self._dialect.health_path)):
                return

    async def can_write(self) -> bool:
        """Tries the server out. Requests that fail together share one trial."""
        if self._trial is None or self._trial.done():
            self._trial = asyncio.create_task(
                self._passes(self._dialect.try_out(), may_be_full=True)
            )
        return await asyncio.shield(self._trial)

    def close(self) -> None:
        if self._trial:
            self._trial.cancel()

    async def _passes(self, check: Awaitable[object], may_be_full: bool = False) -> bool:
        server, start_s = self._dialect.server, time.monotonic()
        try:
            await check
        except ServerError as error:
            slow = isinstance(error, Silent) and server.heard_s > start_s
            full = may_be_full and isinstance(error, Busy) and server.open_requests > 0
            if not (slow or full):  # either is only because it is writing other answers
                self._on_down(str(error))
                return False
        return True
