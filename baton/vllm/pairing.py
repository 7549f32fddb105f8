"""Evicts and resumes requests for a `baton engine` that stands before this vLLM.

That adapter is then the one worker, and Baton has scheduled each request before it arrives. The
adapter holds a lease. If it stops renewing that, what it evicted runs again.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from baton.net.pairing import LEASE_S, Control
from baton.vllm.admission import Engine, Request

log = logging.getLogger(__name__)

# An adapter that restarts has a new session, while the lease of its old one still runs.
MAX_SESSIONS = 16


class _Lease(NamedTuple):
    serial: int
    evicted: frozenset[str]
    ends_s: float


class Pairing:
    def __init__(self, engine: Engine, clock: Callable[[], float] = time.monotonic) -> None:
        self._engine, self._clock = engine, clock
        self._leases: dict[str, _Lease] = {}  # by session, the soonest to end first
        # One tag has several requests if the caller wants several choices.
        self._tagged: dict[str, tuple[str, Request]] = {}  # by request id
        self._held: set[str] = set()  # request ids
        self._settled = True  # whether those are just the ones that should be held

    def control(self, control: Control) -> None:
        old = self._leases.get(control.session)
        if old and old.serial >= control.serial:
            return
        self._leases.pop(control.session, None)
        ends_s = self._clock() + LEASE_S
        self._leases[control.session] = _Lease(control.serial, frozenset(control.evicted), ends_s)
        if len(self._leases) > MAX_SESSIONS:
            del self._leases[next(iter(self._leases))]
        self._settled = False

    def add(self, request: Request, tag: str) -> None:
        """Call it once the engine has queued the request. Its eviction may have come first."""
        self._tagged[request.request_id] = tag, request
        if self._is_evicted(tag):
            self._settled = False

    def end(self, request_id: str) -> None:
        self._tagged.pop(request_id, None)
        self._held.discard(request_id)

    def before_step(self) -> None:
        while self._leases and next(iter(self._leases.values())).ends_s <= self._clock():
            if self._leases.pop(next(iter(self._leases))).evicted:
                log.warning("baton engine was silent for %g s, so what it evicted runs", LEASE_S)
                self._settled = False
        if not self._settled:
            settled = [self._settle(tag, request) for tag, request in self._tagged.values()]
            self._settled = all(settled)

    def _is_evicted(self, tag: str) -> bool:
        return any(tag in lease.evicted for lease in self._leases.values())

    def _settle(self, tag: str, request: Request) -> bool:
        """False: it should be held, and cannot stop yet."""
        engine, is_held = self._engine, request.request_id in self._held
        if self._is_evicted(tag) == is_held:
            return True
        if is_held:
            self._held.remove(request.request_id)
            engine.release(request)
            return True
        if engine.has_started(request) and not engine.preempt(request):
            return False
        self._held.add(request.request_id)
        engine.hold([request])
        return True
