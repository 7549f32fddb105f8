"""A limit on a server's silence that can be suspended, for a request that is evicted inside it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from baton.adapter.http.errors import ServerTimeout


class SilenceTimer:
    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None
        self._limit_s = 0.0
        self._suspended = False

    @asynccontextmanager
    async def limit(self, limit_s: float) -> AsyncIterator[None]:
        """Raises ServerTimeout."""
        self._limit_s = limit_s
        try:
            async with asyncio.timeout(None) as self._timeout:
                self.restart()
                yield
        except TimeoutError:
            raise ServerTimeout("the server did not answer in time") from None
        finally:
            self._timeout = None

    def restart(self) -> None:
        if self._timeout and not self._timeout.expired():
            due_s = asyncio.get_running_loop().time() + self._limit_s
            self._timeout.reschedule(None if self._suspended else due_s)

    def suspend(self, suspended: bool) -> None:
        self._suspended = suspended
        self.restart()
