"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf

Event = int  # the serial number of one that was scheduled


class Clock:
    """Runs events in order of time, and those at one time in the order they were scheduled."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, Event]] = []
        self._pending: dict[Event, Callable[[], object]] = {}
        self._work: set[Event] = set()
        self._serials = count()

    @property
    def next_s(self) -> float:
        return self._events[0][0] if self._events else inf

    @property
    def work_in_flight(self) -> int:
        return len(self._work)

    def at(self, at_s: float, event: Callable[[], object], *, work: bool = False) -> Event:
        """`work` marks a message, step or copy, as against a timer or an act from outside."""
        serial = next(self._serials)
        self._pending[serial] = event
        if work:
            self._work.add(serial)
        heappush(self._events, (max(at_s, self.now_s), serial))
        return serial

    def cancel(self, serial: Event) -> None:
        """Does nothing to one that has run."""
        self._pending.pop(serial, None)
        self._work.discard(serial)

    def tick(self) -> None:
        self.now_s, serial = heappop(self._events)
        self._work.discard(serial)
        if event := self._pending.pop(serial, None):
            event()


class Wire:
    """One direction of a stream. Whatever the delays, it delivers in order."""

    def __init__(self, clock: Clock, delay_s: Callable[[], float]) -> None:
        self._clock = clock
        self._delay_s = delay_s
        self._last_s = 0.0

    def send(self, deliver: Callable[[], object]) -> None:
        self._last_s = max(self._last_s, self._clock.now_s + self._delay_s())
        self._clock.at(self._last_s, deliver, work=True)
