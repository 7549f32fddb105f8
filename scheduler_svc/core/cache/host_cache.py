"""One worker's host memory. The scheduler decides what is in it, so the worker evicts nothing."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.ledger import FreedBlocks, KvLedger, Listener
from scheduler_svc.core.cache.sessions import Session


class HostCache:
    """Sessions and copies under way hold blocks. The rest stay until room is needed."""

    def __init__(
        self, capacity: int, cached: Iterable[int], added: Listener, removed: Listener
    ) -> None:
        self.kept: dict[Session, Sequence[int]] = {}
        self._dropped = array("Q")  # the worker has not been told yet
        self._removed = removed
        self.kv = KvLedger(capacity, cached, added, self._drop)
        self._kept_hashes = 0
        self._order: list[Session] = []  # the most dispensable last
        self._sorted_until_s = -inf

    @property
    def blocks(self) -> int:
        return self.kv.used + self.kv.cached_blocks

    def victims(
        self, hashes: Sequence[int], session: Session, now_s: float
    ) -> list[Session] | None:
        """Who would have to go so that it can keep the session. None: some are less dispensable."""
        short = len(hashes) - self.kv.held(hashes) - self.kv.free
        # Sessions that share nearly all take no room here, and still take the scheduler's memory.
        excess = self._kept_hashes + len(hashes) - tuning.HASHES_A_BLOCK * self.kv.capacity
        freed, limit, victims = FreedBlocks(self.kv, hashes), session.dispensability(now_s), []
        if own := self.kept.get(session):
            freed.add(own, len(own))
        others = (other for other in self._most_dispensable(now_s) if other is not session)
        while freed.blocks < short or excess > 0:
            if (other := next(others, None)) is None or other.dispensability(now_s) <= limit:
                return None
            victims.append(other)
            freed.add(self.kept[other], len(self.kept[other]))
            excess -= len(self.kept[other])
        return victims

    def keep(self, session: Session, hashes: Sequence[int]) -> None:
        self.release(session)
        self.kept[session] = hashes
        self._kept_hashes += len(hashes)
        self.kv.acquire(hashes, len(hashes))

    def release(self, session: Session) -> None:
        if (hashes := self.kept.pop(session, None)) is not None:
            self._kept_hashes -= len(hashes)
            self.kv.release(hashes, len(hashes))

    def resize(self, capacity: int, now_s: float) -> None:
        """A swap takes back the room that was borrowed, from any session."""
        if self.kv.used > capacity:
            self._sorted_until_s = -inf
            for session in self._most_dispensable(now_s):
                self.release(session)
                if self.kv.used <= capacity:
                    break
        self.kv.resize(capacity)

    def take_dropped(self) -> Sequence[int]:
        dropped, self._dropped = self._dropped, array("Q")
        return dropped

    def _drop(self, hashes: Sequence[int]) -> None:
        self._dropped.extend(hashes)
        self._removed(hashes)

    def _most_dispensable(self, now_s: float) -> Iterator[Session]:
        """The more there are, the longer an order is used, so that each eviction costs the same."""
        order = self._order
        while order and order[-1] not in self.kept:
            order.pop()
        if now_s >= self._sorted_until_s or not order:
            order[:] = sorted(self.kept, key=lambda session: session.dispensability(now_s))
            self._sorted_until_s = now_s + tuning.SORT_S_A_SESSION * len(order)
        return filter(self.kept.__contains__, reversed(order))
