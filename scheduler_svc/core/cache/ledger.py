"""The scheduler's count of one worker's KV blocks, held and cached."""

from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from scheduler_svc.core.cache.prefix_tree import Run

Listener = Callable[[Sequence[int]], None]


class KvLedger:
    """What live requests hold is exact. What is cached is a hint, and a miss costs only time.

    A holding is `blocks` blocks, of which the first `len(hashes)` are shared by hash. The listeners
    are told of each hashed block that comes and goes.
    """

    def __init__(
        self,
        capacity: int,
        cached: Iterable[int] = (),
        added: Listener = lambda hashes: None,
        removed: Listener = lambda hashes: None,
    ) -> None:
        self.capacity = capacity
        self.used = 0
        self.released = 0  # all the blocks that have ever become unheld, which dates a release
        self.root = Run(array("Q"))
        self._added, self._removed = added, removed
        # Cached and unheld, in the worker's LRU order, which has a run after all below it.
        self._idle: OrderedDict[Run, None] = OrderedDict()
        self._idle_blocks = 0
        # What the worker had when it joined. A prompt that finds them gives them their places.
        self._unplaced = OrderedDict.fromkeys(cached)
        added(list(self._unplaced))
        self._evict()

    def __iter__(self) -> Iterator[int]:
        """All its hashes, held or not."""
        return chain(self._unplaced, *(run.hashes for run in self.root.walk()))

    @property
    def free(self) -> int:
        return self.capacity - self.used

    @property
    def cached_blocks(self) -> int:
        """Those that nobody holds."""
        return self._idle_blocks + len(self._unplaced)

    def margin(self, released: int) -> int:
        """At least how many blocks can be taken before any that was released since then goes."""
        return self.free - min(self._idle_blocks, self.released - released)

    def held(self, hashes: Sequence[int]) -> int:
        """Leading blocks that a live request holds, and so cost nothing more."""
        if not hashes or hashes[0] not in self.root.children:
            return 0
        return sum([blocks for run, blocks in self.root.path(hashes) if run.holders])

    def shared(self, hashes: Sequence[int]) -> int:
        """Leading blocks of a holding that another holding has too."""
        return sum([blocks for run, blocks in self.root.path(hashes) if run.holders > 1])

    def cached(self, hashes: Sequence[int]) -> int:
        """Leading blocks that are believed to be written by the time a new batch runs."""
        depth = 0
        for run, blocks in self.root.path(hashes):
            if run.written < blocks:
                return depth + run.written
            depth += blocks
        return self._unplaced_until(hashes, depth) if self._unplaced else depth

    def acquire(self, hashes: Sequence[int], blocks: int) -> None:
        last, depth = self.root, 0
        for run, matched in self.root.exact_path(hashes):  # so `path` finds the same runs later
            last = run.split(matched) if matched < len(run.hashes) else run
            depth += matched
            if last.holders:
                blocks -= matched
            else:
                self._idle.pop(last, None)
                self._idle_blocks -= matched
            last.holders += 1
        if depth < len(hashes):
            self._add_run(last, hashes[depth:])
        self.grow(blocks)

    def grow(self, blocks: int) -> None:
        self.used += blocks
        if self.used + self._idle_blocks + len(self._unplaced) > self.capacity:
            self._evict()

    def release(self, hashes: Sequence[int], blocks: int) -> None:
        self.used -= blocks - len(hashes)
        below = None
        for run, size in reversed(self.root.path(hashes)):  # tails are evicted before their heads
            run.holders -= 1
            if run.holders:
                continue
            self.used -= size
            self._idle_blocks += size
            self.released += size
            if below and run.written == size and len(run.children) == 1:
                below.absorb_parent()
                continue
            self._idle[run] = None
            if run.written < size:
                self._drop(run, run.written)
            below = run if run.written else None

    def extend(self, hashes: Sequence[int], longer: Sequence[int]) -> None:
        """More blocks of a holding get hashes. All up to them are written."""
        self.used -= len(longer) - len(hashes)
        self.acquire(longer, len(longer))
        self.mark_written(longer, len(longer))
        self.release(hashes, len(hashes))

    def demote(self, hashes: Sequence[int], just_released: bool = False) -> int:
        """Has the end of a prefix evicted next, as far as it leads to no other. Says from where."""
        path = self.root.path(hashes)
        start, tail = sum([blocks for _, blocks in path]), list[Run]()
        for run, blocks in reversed(path):
            if run.holders or blocks < len(run.hashes) or len(run.children) > bool(tail):
                break
            tail.append(run)
            start -= blocks
        if just_released:
            self.released -= sum([len(run.hashes) for run in tail])
        for run in reversed(tail):
            self._idle.move_to_end(run, last=False)
        return start if tail else len(hashes)

    def mark_written(self, hashes: Sequence[int], blocks: int) -> None:
        """That many leading blocks of a holding."""
        for run, size in self.root.path(hashes):
            run.written = max(run.written, min(size, blocks))
            blocks -= size

    def mark_cached(self, hashes: Sequence[int]) -> None:
        """For leading blocks that need not be held, and for which there is room."""
        self.acquire(hashes, len(hashes))
        self.mark_written(hashes, len(hashes))
        self.release(hashes, len(hashes))

    def mark_missing(self, hashes: Sequence[int], blocks: int) -> None:
        """All but that many leading blocks."""
        for run, size in self.root.path(hashes):
            if blocks < size and run.holders:
                run.written = min(run.written, max(0, blocks))
            elif blocks < size:
                self._drop(run, max(0, blocks))
                return
            blocks -= size

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self._evict()

    def clear(self) -> None:
        """For a worker that has left, and holds nothing."""
        self.resize(0)

    def _add_run(self, parent: Run, hashes: Sequence[int]) -> None:
        run = parent.extend(hashes)
        run.holders = 1
        if self._unplaced:
            run.written = self._unplaced_until(hashes, 0)
            if placed := self._unplaced.keys() & hashes:  # the listeners know of these
                hashes = [digest for digest in hashes if digest not in placed]
                for digest in placed:
                    del self._unplaced[digest]
        self._added(hashes)

    def _unplaced_until(self, hashes: Sequence[int], start: int) -> int:
        return bisect_left(hashes, True, start, key=lambda digest: digest not in self._unplaced)

    def _forget_unplaced(self, hashes: Sequence[int]) -> None:
        for digest in hashes:
            del self._unplaced[digest]
        self._removed(hashes)

    def _evict(self) -> None:
        room = max(0, self.capacity - self.used)
        if self._unplaced:
            excess = self._idle_blocks + len(self._unplaced) - room
            self._forget_unplaced(list(islice(self._unplaced, max(0, excess))))
        while (excess := self._idle_blocks - room) > 0:
            oldest = next(iter(self._idle))
            self._drop(oldest, max(0, len(oldest.hashes) - excess))

    def _drop(self, run: Run, kept_blocks: int) -> None:
        """Forgets the rest of an idle run, and all below it."""
        for below in run.walk():
            del self._idle[below]
            self._idle_blocks -= len(below.hashes)
            self._removed(below.hashes)
        self._idle_blocks -= len(run.hashes) - kept_blocks
        self._removed(run.hashes[kept_blocks:])
        run.truncate(kept_blocks)
        if not kept_blocks:
            del self._idle[run]


class FreedBlocks:
    """Counts the blocks that would really come free if a set of holdings left.

    Blocks of `keep`, the prefix of the request that wants the room, stay in use.
    """

    def __init__(self, ledger: KvLedger, keep: Sequence[int] = ()) -> None:
        self.blocks = 0
        self._root = ledger.root
        self._kept = dict(ledger.root.path(keep))
        self._gone: Counter[Run] = Counter()

    def add(self, hashes: Sequence[int], blocks: int) -> None:
        self._count(hashes, blocks, 1)

    def remove(self, hashes: Sequence[int], blocks: int) -> None:
        self._count(hashes, blocks, -1)

    def _count(self, hashes: Sequence[int], blocks: int, sign: int) -> None:
        self.blocks += sign * (blocks - len(hashes))
        for run, size in self._root.path(hashes):
            before = self._gone[run]
            self._gone[run] = before + sign
            if max(before, before + sign) == run.holders:
                self.blocks += sign * (size - self._kept.get(run, 0))
