"""Transfers share the links that they cross, as the pieces of real copies take turns."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from scheduler_svc.sim.clock import Clock, Event


class Link:
    """One direction of one worker's bandwidth."""

    def __init__(self) -> None:
        self.transfers: list[Transfer] = []


class Transfer:
    """It moves at an equal share of the busiest of its links. It starts when it is made."""

    def __init__(
        self, clock: Clock, links: Iterable[Link], alone_s: float, on_end: Callable[[], None]
    ) -> None:
        self._clock = clock
        self._links = tuple(links)
        self._on_end = on_end
        self._sharers = 1
        self._end_s = clock.now_s + alone_s
        self._end: Event = clock.at(self._end_s, self._finish, work=True)
        for link in self._links:
            link.transfers.append(self)
        _reshare(self._links)

    def cancel(self) -> None:
        """Frees its links, unless it has ended."""
        self._clock.cancel(self._end)
        links, self._links = self._links, ()
        for link in links:
            link.transfers.remove(self)
        _reshare(links)

    def adjust_speed(self) -> None:
        sharers = max(len(link.transfers) for link in self._links)
        if sharers != self._sharers:
            now_s = self._clock.now_s
            self._end_s = now_s + (self._end_s - now_s) * sharers / self._sharers
            self._sharers = sharers
            self._clock.cancel(self._end)
            self._end = self._clock.at(self._end_s, self._finish, work=True)

    def _finish(self) -> None:
        self.cancel()
        self._on_end()


def _reshare(links: Iterable[Link]) -> None:
    for link in links:
        for transfer in link.transfers:
            transfer.adjust_speed()
