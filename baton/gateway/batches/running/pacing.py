"""How many lines to send, and whose. There is no I/O here."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from baton.v1.scheduler_pb2 import GetLoadResponse

_MIN_BACKLOG = 4
_UNKNOWN_LIMIT = 2**32


class Load(NamedTuple):
    """That of all cells, for one model and priority."""

    slots: int
    usable_slots: int  # free, or held by less urgent requests
    waiting: int
    max_waiting: int = _UNKNOWN_LIMIT

    @property
    def most_waiting(self) -> int:
        """The other half of the queue is left to other requests."""
        return max(1, self.max_waiting // 2)

    @property
    def backlog(self) -> int:
        """How many requests should wait, so that a slot need not wait for the next reading."""
        return min(max(_MIN_BACKLOG, self.slots // 2), self.most_waiting)

    @property
    def window(self) -> int:
        """The most that one tenant may have sent and not seen begin."""
        return self.slots + self.backlog


class Source(Protocol):
    """A batch. It counts choices, since each is a request to a scheduler."""

    @property
    def tenant(self) -> str: ...

    @property
    def running(self) -> int: ...

    @property
    def can_start(self) -> bool: ...

    def count_waiting(self) -> int:
        """Those of `running` whose answers have not begun."""

    def start_line(self) -> int:
        """Returns its choices."""


def total_load(loads: Iterable[GetLoadResponse]) -> Load | None:
    """None: no cell can serve."""
    if not (ready := [load for load in loads if load.ready]):
        return None
    return Load(
        slots=sum(load.slots for load in ready),
        usable_slots=sum(load.free_slots + load.preemptible_slots for load in ready),
        waiting=sum(load.waiting_ahead for load in ready),
        max_waiting=sum(load.max_waiting or _UNKNOWN_LIMIT for load in ready),
    )


def feed(sources: Sequence[Source], load: Load) -> None:
    """Starts lines until the slots are full and a short backlog waits.

    Each tenant may keep its part of that backlog waiting however long the queue is, or one line
    if it is half full. So the scheduler has a line of each to choose from, and shares out the slots
    by its own rules. A load does not count what waits for a quota, so the window bounds that.
    """
    by_tenant = defaultdict(list)
    for source in sources:
        by_tenant[source.tenant].append(source)
    turns = [
        (sum(each.count_waiting() for each in its), sum(each.running for each in its), tenant)
        for tenant, its in by_tenant.items()
    ]
    heapq.heapify(turns)
    room = min(load.usable_slots + load.backlog, load.most_waiting) - load.waiting
    part = math.ceil(min(load.backlog, max(1, load.most_waiting - load.waiting)) / len(by_tenant))
    while turns and turns[0][0] < (load.window if room > 0 else part):
        waiting, running, tenant = heapq.heappop(turns)
        if ready := [each for each in by_tenant[tenant] if each.can_start]:
            # Of two that run as many, the one that was passed over goes next.
            chosen = min(ready, key=lambda each: each.running)
            by_tenant[tenant].remove(chosen)
            by_tenant[tenant].append(chosen)
            choices = chosen.start_line()
            room -= choices
            heapq.heappush(turns, (waiting + choices, running + choices, tenant))
