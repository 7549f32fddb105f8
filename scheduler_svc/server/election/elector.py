"""Who leads.

A standby takes the lease once it has seen it unchanged for a whole duration. A leader stops when
most of a duration has passed since it sent its last good renewal. Each counts on its own clock, and
the leader began to count first, so it stops first.

kubernetes_asyncio.leaderelection is not used. Its calls have no timeout, so a leader that is cut
off goes on leading. It also counts by the wall clock, and never gives a lease up.
"""

import asyncio
import logging
import secrets
import socket
from http import HTTPStatus
from math import inf
from time import monotonic

from baton.errors import StartupError
from baton.net.protocol import printable
from scheduler_svc.server.election.lease import Lease, LeaseError, LeaseRecord

log = logging.getLogger(__name__)

# Shares of the lease's duration.
_LOOK_EVERY = 0.05
_RENEW_EVERY = 0.1
_LEAD_FOR = 0.8

_RESIGN_TRIES = 2  # a renewal that was cut short may still land, between the read and the write
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class LeaderElector:
    def __init__(self, lease: Lease) -> None:
        # Not the host alone: only this very process may take its own name in the lease on trust.
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._lease = lease
        self._seen = LeaseRecord()
        self._free_at_s = -inf
        self._lead_until_s = -inf
        self._has_claimed = False
        self._complaint = ""

    async def enter(self) -> None:
        """Returns once the lease can be read. Raises StartupError if that is not allowed."""
        while True:
            try:
                return await self._look()
            except LeaseError as error:
                if error.status in _REFUSALS:
                    raise StartupError(
                        f"cannot read the lease {self._lease.path} ({error}); the scheduler's "
                        "account needs get, create and update on it"
                    ) from None
                self._complain(error)
            await self._pause(_RENEW_EVERY)

    async def win(self) -> None:
        """Returns once this scheduler leads."""
        while not await self._claim():
            await self._pause(_LOOK_EVERY)
        log.info("leading, as %s holds the lease %s", self.identity, self._lease.path)

    async def hold(self) -> str:
        """Renews the lease. When this returns, with the reason, the scheduler must stop at once.

        The deadline is a timer of the loop, so after a freeze it fires ahead of any new plan.
        """
        try:
            async with asyncio.timeout(self._lead_until_s - monotonic()) as deadline:
                while True:
                    await self._pause(_RENEW_EVERY)
                    if await self._claim():
                        left_s = self._lead_until_s - monotonic()
                        deadline.reschedule(asyncio.get_running_loop().time() + left_s)
                    elif self._lead_until_s == -inf:
                        return f"{printable(self._seen.holder)} has taken it"
        except TimeoutError:
            return f"it could not be renewed for {_LEAD_FOR * self._lease.duration_s:g} s"

    async def resign(self) -> None:
        """Frees the lease if it is this scheduler's, so that a standby need not wait."""
        claimed, self._has_claimed = self._has_claimed, False
        try:
            for _ in range(_RESIGN_TRIES if claimed else 0):
                record = await self._lease.read()
                if record.holder != self.identity or await self._lease.write(record, ""):
                    return
        except LeaseError as error:
            log.warning("could not give up the lease, so a standby waits it out: %s", error)

    async def _claim(self) -> bool:
        """Takes or renews the lease, if it may. Whether it did."""
        try:
            await self._look()
            sent_s = monotonic()
            may = sent_s >= self._free_at_s
            self._has_claimed |= may
            won = may and await self._lease.write(self._seen, self.identity)
        except LeaseError as error:
            self._complain(error)
            return False
        self._complaint = ""
        if won:
            self._lead_until_s = sent_s + _LEAD_FOR * self._lease.duration_s
        return won and monotonic() < self._lead_until_s

    async def _look(self) -> None:
        record = await self._lease.read()
        last, self._seen = self._seen, record
        if record.version == last.version:
            return
        # The holder of a lease that was deleted may not know yet, so it keeps its time.
        claim = record if record.stored else last
        holder, duration_s = claim.holder, claim.duration_s
        if holder in ("", self.identity):
            self._free_at_s = -inf
            return
        self._free_at_s = monotonic() + (duration_s or self._lease.duration_s)
        self._lead_until_s = -inf
        if holder != last.holder:
            log.info("standing by, as %s holds the lease %s", printable(holder), self._lease.path)

    def _complain(self, error: LeaseError) -> None:
        if str(error) != self._complaint:
            self._complaint = str(error)
            log.warning("cannot use the lease %s: %s", self._lease.path, error)

    async def _pause(self, share: float) -> None:
        await asyncio.sleep(share * self._lease.duration_s)
