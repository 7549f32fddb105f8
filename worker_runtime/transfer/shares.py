"""The cached blocks that the scheduler has let other workers read, and for how long."""

import asyncio
import contextlib
import hmac
import itertools
import time
from array import array
from dataclasses import dataclass, field

from baton.v1 import worker_pb2 as pb
from worker_runtime.transfer.cached_run import CachedRun

# Past either, the oldest shares end early.
MAX_SHARES = 4096
MAX_SHARED_BLOCKS = 2**22
MAX_LIFETIME_S = 600.0
MAX_WAITING_CALLS = 256  # one more is refused at once

_WAIT_S = 1.0
_MAX_LOCATED = 8  # runs of one share that wait for their Confirm

_versions = itertools.count(1)


@dataclass(slots=True)
class Share:
    hashes: "array[int]"
    secret: bytes = field(repr=False)
    ends_s: float
    _located: dict[int, tuple[int, CachedRun]] = field(default_factory=dict)  # by version

    def note_located(self, start: int, run: CachedRun) -> int:
        """Returns the version by which `confirm` knows the run."""
        if len(self._located) >= _MAX_LOCATED:
            del self._located[next(iter(self._located))]
        version = next(_versions)
        self._located[version] = start, run
        return version

    def confirm(self, start: int, version: int) -> int:
        """How many leading blocks have stayed where they were located."""
        located = self._located.get(version)
        return located[1].intact() if located and located[0] == start else 0


class Shares:
    """Lives on the network loop."""

    def __init__(self) -> None:
        self._shares: dict[int, Share] = {}  # oldest first
        self._blocks = 0
        self._waiting = 0
        self._added = asyncio.Event()

    def add(self, order: pb.ShareBlocks) -> None:
        now_s = time.monotonic()
        if order.id in self._shares or not order.secret:
            return
        ends_s = now_s + min(order.lifetime_ms / 1000, MAX_LIFETIME_S)
        self._shares[order.id] = Share(array("Q", order.block_hashes), order.secret, ends_s)
        self._blocks += len(order.block_hashes)
        while self._shares:
            share_id, oldest = next(iter(self._shares.items()))
            fits = len(self._shares) <= MAX_SHARES and self._blocks <= MAX_SHARED_BLOCKS
            if fits and now_s < oldest.ends_s:
                break
            self._blocks -= len(self._shares.pop(share_id).hashes)
        self._added.set()
        self._added.clear()

    def clear(self) -> None:
        self._shares.clear()
        self._blocks = 0

    def find(self, share_id: int, secret: bytes) -> Share | None:
        share = self._shares.get(share_id)
        is_open = share and time.monotonic() < share.ends_s
        return share if share and is_open and hmac.compare_digest(share.secret, secret) else None

    async def wait_for(self, share_id: int, secret: bytes) -> Share | None:
        """A wrong secret waits as long as an unknown id, so that the two look the same."""
        if self._waiting < MAX_WAITING_CALLS:
            self._waiting += 1
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WAIT_S):
                        while not self.find(share_id, secret):
                            await self._added.wait()
            finally:
                self._waiting -= 1
        return self.find(share_id, secret)
