"""The scheduler's count of one worker's KV blocks, held and cached."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence


def _leading(hashes: Sequence[int], holds: Callable[[int], bool]) -> int:
    """Hashes are chained, so what holds for a block holds for those before it."""
    if not hashes or not holds(hashes[0]):
        return 0
    return bisect_left(hashes, True, key=lambda digest: not holds(digest))


class KvLedger:
    """What live requests hold is exact. What is cached is a hint, and a miss costs only time.

    A holding is `blocks` blocks, of which the first `len(hashes)` are shared by hash.
    """

    def __init__(self, capacity: int, cached: Iterable[int] = ()) -> None:
        self.capacity = capacity
        self.used = 0
        self.holders: dict[int, int] = {}
        self._idle = OrderedDict.fromkeys(cached)  # cached and unheld, in the worker's LRU order
        self._written = set(self._idle)
        self._evict()

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def held(self, hashes: Sequence[int]) -> int:
        """Leading blocks that a live request holds, and so cost nothing more."""
        return _leading(hashes, self.holders.__contains__)

    def shared(self, hashes: Sequence[int]) -> int:
        """Leading blocks of a holding that another holding has too."""
        return _leading(hashes, lambda digest: self.holders[digest] > 1)

    def cached(self, hashes: Sequence[int]) -> int:
        """Leading blocks that are believed to be written by the time a new batch runs."""
        return _leading(hashes, self._written.__contains__)

    def acquire(self, hashes: Sequence[int], blocks: int) -> None:
        holders = self.holders
        held = self.held(hashes)
        for digest in hashes[:held]:
            holders[digest] += 1
        new = dict.fromkeys(hashes[held:], 1)
        holders.update(new)
        for digest in filter(self._idle.__contains__, new):
            del self._idle[digest]
        self.grow(blocks - held)

    def grow(self, blocks: int) -> None:
        self.used += blocks
        self._evict()

    def release(self, hashes: Sequence[int], blocks: int) -> None:
        holders = self.holders
        shared = self.shared(hashes)
        for digest in hashes[:shared]:
            holders[digest] -= 1
        idle, written = self._idle, self._written
        for digest in reversed(hashes[shared:]):  # tails are evicted before their heads
            del holders[digest]
            if digest in written:
                idle[digest] = None
        self.used -= blocks - shared

    def mark_written(self, hashes: Sequence[int]) -> None:
        """For blocks that are held."""
        self._written.update(hashes)

    def mark_cached(self, hashes: Sequence[int]) -> None:
        """For blocks that need not be held."""
        self._written.update(hashes)
        self._idle.update((digest, None) for digest in hashes if digest not in self.holders)
        self._evict()

    def mark_missing(self, hashes: Sequence[int]) -> None:
        self._written.difference_update(hashes)

    def _evict(self) -> None:
        for _ in range(len(self._idle) - max(0, self.capacity - self.used)):
            self._written.discard(self._idle.popitem(last=False)[0])


class FreedBlocks:
    """Counts the blocks that would really come free if a set of holdings left.

    Blocks of `keep`, the prefix of the request that wants the room, stay in use.
    """

    def __init__(self, ledger: KvLedger, keep: Sequence[int] = ()) -> None:
        self.blocks = 0
        self._ledger = ledger
        self._keep = set(keep[: ledger.held(keep)])
        self._gone: Counter[int] = Counter()

    def add(self, hashes: Sequence[int], blocks: int) -> None:
        self._count(hashes, blocks, 1)

    def remove(self, hashes: Sequence[int], blocks: int) -> None:
        self._count(hashes, blocks, -1)

    def _count(self, hashes: Sequence[int], blocks: int, sign: int) -> None:
        kept = _leading(hashes, self._keep.__contains__)
        shared = max(kept, self._ledger.shared(hashes))
        self.blocks += sign * (blocks - shared)
        for digest in hashes[kept:shared]:
            before = self._gone[digest]
            self._gone[digest] = before + sign
            if max(before, before + sign) == self._ledger.holders[digest]:
                self.blocks += sign
