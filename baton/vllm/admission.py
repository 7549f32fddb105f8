"""Announces an engine's own requests, applies the scheduler's orders, and reports progress.

A request is admitted from the scheduler's `run` order until it stops. Otherwise it is held.
This runs on the engine's thread, and never blocks a step that has work.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from baton.net.protocol import MAX_DURATION_MS
from baton.v1 import worker_pb2 as pb
from baton.vllm.connection import Epoch, SchedulerConnection
from baton.vllm.settings import PluginSettings

log = logging.getLogger(__name__)

COUNT_INTERVAL_S = 0.05
MAX_ANNOUNCED = 1000  # in one report
_MAX_HASHES = 2**17  # the same, but for those of its last request
# A message costs more than all else here. So an arrival this soon after another gets no report of
# its own, and goes with the next step's.
_BURST_S = 0.025
# An engine whose requests are all held goes round its loop with nothing to do. This slows it down.
_IDLE_WAIT_S = 0.002


class Request(Protocol):
    """What is read of an engine's request."""

    request_id: str
    arrival_time: float  # as from time.time()

    @property
    def num_output_tokens(self) -> int: ...


class Engine(Protocol):
    """What the controller can do to an engine. An observer does none of it."""

    def has_started(self, request: Request) -> bool:
        """Whether it runs, or has KV for some other reason."""

    def hold(self, requests: Sequence[Request]) -> None:
        """Keeps requests that have not started from starting."""

    def release(self, request: Request) -> None:
        """Lets it start, if it is held."""

    def preempt(self, request: Request) -> bool:
        """Frees the KV of one that has started. False: that cannot be done yet."""


@dataclass(slots=True, eq=False)
class _RequestState:
    handle: int
    request: Request
    announcement: pb.OwnRequest
    counted: int = 0  # the tokens of its answer that the scheduler knows of


class AdmissionController:
    def __init__(
        self, engine: Engine, connection: SchedulerConnection, settings: PluginSettings
    ) -> None:
        self._engine, self._connection, self._settings = engine, connection, settings
        self._enforcing = not settings.observe
        self._handles = count(1)
        self._by_id: dict[str, _RequestState] = {}
        self._by_handle: dict[int, _RequestState] = {}
        self._idle_since_s: float | None = None
        self._counted_s = self._arrived_s = 0.0
        self._begin(None)

    def _begin(self, epoch: Epoch | None) -> None:
        """Forgets all that was agreed in the last epoch."""
        self._epoch = epoch
        self._admitted: set[_RequestState] = set()
        # Those with no new token since their admission, and how many they had then.
        self._starting: dict[_RequestState, int] = {}
        self._evicting: set[_RequestState] = set()  # evicted, and not yet able to stop
        self._announced: list[pb.OwnRequest] = []
        self._hashes = 0  # in those
        self._counts: dict[int, int] = {}
        self._events: list[pb.OwnEvent] = []

    def add(self, request: Request, announcement: pb.OwnRequest) -> None:
        """Call it once the engine has queued the request."""
        self._sync_epoch()
        state = _RequestState(next(self._handles), request, announcement)
        announcement.handle, announcement.observed = state.handle, not self._enforcing
        self._by_id[request.request_id] = self._by_handle[state.handle] = state
        if self._epoch is None:
            return
        if self._enforcing:
            self._engine.hold([request])
        self._announce(state)
        # An engine takes arrivals during a step, so the answer can be here before the next.
        last_s, self._arrived_s = self._arrived_s, time.monotonic()
        if self._arrived_s - last_s > _BURST_S:
            self._send()

    def end(self, request_id: str, *, finished: bool) -> None:
        state = self._by_id.pop(request_id, None)
        if state is None:
            return
        del self._by_handle[state.handle]
        if self._epoch is not None:
            self._revoke(
                state, pb.OWN_EVENT_KIND_FINISHED if finished else pb.OWN_EVENT_KIND_ABORTED
            )

    def preempted(self, request_id: str) -> None:
        """Call it when the engine has put a request back in its queue."""
        state = self._by_id.get(request_id)
        if not self._enforcing or state is None or state not in self._admitted:
            return
        if not self._engine.has_started(state.request):  # after a reset of its cache, it has
            self._evict(state)

    def before_step(self, *, only_held: bool) -> None:
        """`only_held` says that the engine has requests, and may run none of them."""
        if only_held:
            self._send()
            self._connection.has_orders.wait(_IDLE_WAIT_S)
        self._connection.has_orders.clear()
        self._sync_epoch()
        if self._epoch is None:
            return
        for state in list(self._evicting):
            self._evict(state)
        while self._epoch.orders:
            self._apply(self._epoch.orders.popleft())
        self._limit_idling(only_held and not self._admitted)

    def after_step(self) -> None:
        if self._epoch is None:
            return
        now_s = time.monotonic()
        for state, before in list(self._starting.items()):
            if state.request.num_output_tokens > before:
                del self._starting[state]
                self._count(state)
        if now_s - self._counted_s >= COUNT_INTERVAL_S:
            self._counted_s = now_s
            for state in self._admitted.difference(self._starting):
                self._count(state)
        self._send()

    def close(self) -> None:
        self._send()
        self._connection.close()

    def _sync_epoch(self) -> None:
        epoch = self._connection.epoch
        if epoch is self._epoch:
            return
        self._begin(epoch)
        self._idle_since_s = None
        if epoch is not None:
            self._announce_all()
        elif self._enforcing:
            if not self._connection.stays_away:
                log.warning("Baton is gone, so vLLM schedules by itself until it is back")
            for state in self._by_id.values():
                self._engine.release(state.request)

    def _announce_all(self) -> None:
        """Those that run go first, so that the scheduler gives their room to nobody else."""
        waiting = []
        for state in self._by_id.values():
            if self._enforcing and self._engine.has_started(state.request):
                self._announce(state)
                self._admit_unasked(state)
            else:
                waiting.append(state)
        if self._enforcing:
            self._engine.hold([state.request for state in waiting])
        for state in waiting:
            self._announce(state)
        self._send()

    def _announce(self, state: _RequestState) -> None:
        if len(self._announced) >= MAX_ANNOUNCED or self._hashes >= _MAX_HASHES:
            self._send()
        self._hashes += len(state.announcement.block_hashes)
        state.announcement.output_tokens = state.counted = state.request.num_output_tokens
        age_ms = (time.time() - state.request.arrival_time) * 1e3
        state.announcement.age_ms = min(max(age_ms, 0.0), MAX_DURATION_MS)
        self._announced.append(state.announcement)

    def _apply(self, order: pb.Order) -> None:
        match order.WhichOneof("order"):
            case "run" if state := self._by_handle.get(order.run):
                if state in self._evicting:  # the earlier `evict` still needs its STOPPED
                    self._revoke(state, pb.OWN_EVENT_KIND_STOPPED)
                self._admit(state)
            case "evict" if (state := self._by_handle.get(order.evict)) and state in self._admitted:
                self._evict(state)

    def _admit(self, state: _RequestState) -> None:
        self._admitted.add(state)
        self._starting[state] = state.request.num_output_tokens
        if self._enforcing:
            self._engine.release(state.request)

    def _admit_unasked(self, state: _RequestState) -> None:
        self._admit(state)
        self._events.append(pb.OwnEvent(handle=state.handle, kind=pb.OWN_EVENT_KIND_STARTED))

    def _evict(self, state: _RequestState) -> None:
        if self._enforcing:
            if self._engine.has_started(state.request) and not self._engine.preempt(state.request):
                self._evicting.add(state)
                return
            self._engine.hold([state.request])
        self._revoke(state, pb.OWN_EVENT_KIND_STOPPED)

    def _revoke(self, state: _RequestState, kind: "pb.OwnEventKind.ValueType") -> None:
        self._admitted.discard(state)
        self._starting.pop(state, None)
        self._evicting.discard(state)
        self._count(state)
        self._events.append(pb.OwnEvent(handle=state.handle, kind=kind))

    def _limit_idling(self, idle: bool) -> None:
        """The last defence against a scheduler that answers, and yet admits nothing."""
        if not idle:
            self._idle_since_s = None
        elif self._idle_since_s is None:
            self._idle_since_s = time.monotonic()
        elif time.monotonic() - self._idle_since_s >= self._settings.idle_hold_s:
            log.warning("Baton kept vLLM idle for BATON_IDLE_HOLD_S, so its requests start unasked")
            for state in self._by_id.values():
                self._admit_unasked(state)
            self._send()

    def _count(self, state: _RequestState) -> None:
        if (tokens := state.request.num_output_tokens) != state.counted:
            self._counts[state.handle] = state.counted = tokens

    def _send(self) -> None:
        if self._epoch is None or not (self._announced or self._counts or self._events):
            return
        report = pb.Report()
        report.own.announced.extend(self._announced)
        report.own.handles.extend(list(self._counts))
        report.own.output_tokens.extend(list(self._counts.values()))
        report.own.events.extend(self._events)
        self._announced, self._hashes, self._counts, self._events = [], 0, {}, []
        self._epoch.send(report)
