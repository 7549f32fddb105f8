"""One worker's host memory. The scheduler decides what is in it, so the worker evicts nothing."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import inf
from operator import attrgetter

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.eviction import ComputeMs, Cut, cuts, state_of
from scheduler_svc.core.cache.ledger import FreedBlocks, KvLedger, Listener
from scheduler_svc.core.cache.sessions import Session


class HostCache:
    """Sessions and copies under way hold blocks. The rest stay until room is needed."""

    def __init__(
        self,
        capacity: int,
        cached: Iterable[int],
        compute_ms: ComputeMs,
        added: Listener,
        removed: Listener,
    ) -> None:
        self.kept: dict[Session, Sequence[int]] = {}
        self._dropped = array("Q")  # the worker has not been told yet
        self._removed = removed
        self.kv = KvLedger(capacity, cached, added, self._drop)
        self._kept_hashes = 0
        self._compute_ms = compute_ms
        self._order: list[Cut] = []  # the last goes first
        self._sorted_until_s = -inf

    @property
    def blocks(self) -> int:
        return self.kv.used + self.kv.cached_blocks

    def room_for(self, session: Session, hashes: Sequence[int], now_s: float) -> list[Cut] | None:
        """What would have to go so that it can keep these. None: they are not worth that."""
        short = len(hashes) - self.kv.held(hashes) - self.kv.free
        # Sessions that share nearly all take no room here, and still take the scheduler's memory.
        excess = self._kept_hashes + len(hashes) - tuning.HASHES_A_BLOCK * self.kv.capacity
        freed, left, chosen = (
            FreedBlocks(self.kv, hashes),
            {session: self.kept.get(session, ())[:0]},
            [],
        )
        if own := self.kept.get(session):
            freed.add(own, len(own))
        if freed.blocks >= short and excess <= 0:
            return []
        own_rank = cuts(session, len(hashes), self._compute_ms, now_s)[-1].rank
        for cut in islice(self._cuts_in_order(now_s), len(hashes) + tuning.SPARE_CUTS):
            if cut.rank <= own_rank:
                break
            before = left.get(cut.session, self.kept[cut.session])
            if len(before) > cut.kept_blocks:
                after = left[cut.session] = before[: cut.kept_blocks]
                freed.add(before, len(before))
                freed.remove(after, len(after))
                excess -= len(before) - len(after)
                chosen.append(cut)
                if freed.blocks >= short and excess <= 0:
                    return chosen
        return None

    def apply(self, cut: Cut) -> None:
        self.keep(cut.session, self.kept[cut.session][: cut.kept_blocks])

    def keep(self, session: Session, hashes: Sequence[int]) -> None:
        self.release(session)
        if hashes:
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
            for cut in self._cuts_in_order(now_s):
                self.apply(cut)
                if self.kv.used <= capacity:
                    break
        self.kv.resize(capacity)

    def take_dropped(self) -> Sequence[int]:
        dropped, self._dropped = self._dropped, array("Q")
        return dropped

    def _drop(self, hashes: Sequence[int]) -> None:
        self._dropped.extend(hashes)
        self._removed(hashes)

    def _cuts_in_order(self, now_s: float) -> Iterator[Cut]:
        """The more there are, the longer an order is used, so that each eviction costs the same."""
        order = self._order
        while order and not self._holds(order[-1]):
            order.pop()
        if now_s >= self._sorted_until_s or not order:
            order.clear()
            for session, hashes in self.kept.items():
                order += cuts(session, len(hashes), self._compute_ms, now_s)
            order.sort(key=attrgetter("rank"))
            self._sorted_until_s = now_s + tuning.SORT_S_A_SESSION * len(self.kept)
        return filter(self._holds, reversed(order))

    def _holds(self, cut: Cut) -> bool:
        blocks = len(self.kept.get(cut.session, ()))
        return blocks > cut.kept_blocks and cut.state == state_of(cut.session)
