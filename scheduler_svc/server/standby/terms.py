"""A scheduler's life under a lease: it stands by, leads, and stands by again."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings, Source
from scheduler_svc.server.standby.election import Election
from scheduler_svc.server.standby.lease import open_lease
from scheduler_svc.server.standby.settings import LeaseSettings
from scheduler_svc.server.standby.waiting import check_ahead, standing_by

log = logging.getLogger(__name__)

Serving = Callable[[ServerSettings, CoreSettings], AbstractAsyncContextManager[object]]


async def take_turns(
    settings: ServerSettings,
    core: CoreSettings,
    source: Source | None,
    leasing: LeaseSettings,
    serving: Serving,
) -> None:
    """Runs until it is cancelled. Each term has a new server. Raises StartupError, SettingError."""
    https = check_ahead(settings, core)
    async with open_lease(leasing) as lease:
        election = Election(lease)
        # No probe is answered before this, so a rollout stops at a pod that could never lead.
        await election.enter()
        try:
            while True:
                async with standing_by(settings, https):
                    await election.win()
                if source:  # keys may have been revoked while it stood by
                    settings, core = source.read()
                await _lead(election, serving(settings, core))
        finally:
            await election.resign()


async def _lead(election: Election, server: AbstractAsyncContextManager[object]) -> None:
    resigning = None
    try:
        async with server:
            try:
                reason = await election.hold()
            except asyncio.CancelledError:
                # A server stops ordering at once, but may then take seconds to send its spans.
                resigning = asyncio.create_task(election.resign())
                raise
            log.warning("lost the lease, as %s; clients will resume elsewhere", reason)
    finally:
        if resigning:
            await resigning
