"""A scheduler's life under a lease: it stands by, leads, and stands by again."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.election.elector import LeaderElector
from scheduler_svc.server.election.lease import open_lease
from scheduler_svc.server.election.settings import LeaseSettings
from scheduler_svc.server.election.standby import check_startup, standing_by
from scheduler_svc.server.settings import ServerSettings, Source

log = logging.getLogger(__name__)

Serving = Callable[[ServerSettings, CoreSettings], AbstractAsyncContextManager[object]]


async def run_with_election(
    settings: ServerSettings,
    core: CoreSettings,
    source: Source | None,
    leasing: LeaseSettings,
    serving: Serving,
) -> None:
    """Runs until it is cancelled. Each term has a new server. Raises StartupError, SettingError."""
    https = check_startup(settings, core)
    async with open_lease(leasing) as lease:
        elector = LeaderElector(lease)
        # No probe is answered before this, so a rollout stops at a pod that could never lead.
        await elector.enter()
        try:
            while True:
                async with standing_by(settings, https):
                    await elector.win()
                if source:  # keys may have been revoked while it stood by
                    settings, core = source.read()
                await _lead(elector, serving(settings, core))
        finally:
            await elector.resign()


async def _lead(elector: LeaderElector, server: AbstractAsyncContextManager[object]) -> None:
    resigning = None
    try:
        async with server:
            try:
                reason = await elector.hold()
            except asyncio.CancelledError:
                # A server stops ordering at once, but may then take seconds to send its spans.
                resigning = asyncio.create_task(elector.resign())
                raise
            log.warning("lost the lease, as %s; clients will resume elsewhere", reason)
    finally:
        if resigning:
            await resigning
