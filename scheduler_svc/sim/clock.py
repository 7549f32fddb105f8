"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf


class Clock:
    """Runs events in order of time, and those at one time in the order they were scheduled."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self.work_in_flight = 0
        self._events: list[tuple[float, int, bool, Callable[[], object]]] = []
        self._serials = count()

    @property
    def next_s(self) -> float:
        return self._events[0][0] if self._events else inf

    def at(self, at_s: float, event: Callable[[], object], *, work: bool = False) -> None:
        """`work` marks a message, step or copy, as against a timer or an act from outside."""
        self.work_in_flight += work
        heappush(self._events, (max(at_s, self.now_s), next(self._serials), work, event))

    def tick(self) -> None:
        self.now_s, _, work, event = heappop(self._events)
        self.work_in_flight -= work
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
