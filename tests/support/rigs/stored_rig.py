"""A scheduler with two tenants' keys, and gateways that keep what those tenants store."""

import contextlib

from sqlalchemy import func, select

from tests.support.databases import opened
from tests.support.rigs.gateway_rig import gateway
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, configured


class StoredRig:
    def __init__(self, scheduler, database_url, stack):
        self.scheduler, self.database_url = scheduler, database_url
        self._stack = stack

    async def gateway(self, **values):
        """A Caller, with the openai package's client of each tenant as `acme` and `globex`."""
        values = {"database": self.database_url} | values
        started = gateway(f"127.0.0.1:{self.scheduler.port}", **values)
        caller = await self._stack.enter_async_context(started)
        caller.acme, caller.globex = (caller.sdk.with_options(api_key=k) for k in (ACME, GLOBEX))
        return caller

    async def count(self, table) -> int:
        async with opened(self.database_url) as database:
            query = select(func.count()).select_from(table)
            return await database.read(lambda connection: connection.scalar(query))


@contextlib.asynccontextmanager
async def storing(folder, database_url):
    async with configured(folder, **KEYS) as scheduler, contextlib.AsyncExitStack() as stack:
        yield StoredRig(scheduler, database_url, stack)
