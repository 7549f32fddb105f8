"""Who holds which slot of host memory: swapped-out sequences, and the host cache."""

import asyncio
import heapq
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from baton.worker import SequenceError
from worker_runtime.host.pool import HostPool


@dataclass(slots=True, eq=False)
class HostBlock:
    """One stay of a block in the cache. Its slot is not written for as long as it is listed."""

    block: int


@dataclass(slots=True, eq=False)
class Save:
    """A copy into the cache, from its order to its end."""

    hashes: Sequence[int]
    dropped: set[int] = field(default_factory=set)  # since its order
    added: dict[int, HostBlock] = field(default_factory=dict)


class HostStore:
    """Any thread may use it. Readers hold nothing, and check afterwards with `find`.

    Slots are taken and written on one thread, so a freed slot is never still being written when it
    is taken again, and a swap can always have every slot that no other swap has.
    """

    def __init__(self, pool: HostPool, max_cached: int) -> None:
        self.pool = pool
        self.max_cached = max_cached
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "kv-host")
        self._used = 0  # slots from here on have never been taken
        self._free: list[int] = []  # a heap, since low slots are pinned and make long runs
        self._cached: OrderedDict[int, HostBlock] = OrderedDict()  # first to be given up first
        self._saves: set[Save] = set()
        self._swapped: dict[int, list[int]] = {}  # by attempt

    def find(self, digest: int) -> HostBlock | None:
        return self._cached.get(digest)

    def cached_hashes(self) -> list[int]:
        with self._lock:
            return list(self._cached)

    def drop(self, hashes: Iterable[int]) -> None:
        dropped = set(hashes)
        with self._lock:
            self._forget(filter(self._cached.__contains__, dropped))
            for save in self._saves:
                save.dropped |= dropped.intersection(save.hashes)

    def begin_save(self, hashes: Sequence[int]) -> Save:
        with self._lock:
            self._saves.add(save := Save(hashes))
        return save

    async def add(self, save: Save, hashes: Sequence[int], buffer: Any) -> int:
        """Caches a buffer's blocks up to one that was dropped or has no room. Returns how many."""
        return await self._on_writer(lambda: self._add(save, hashes, buffer))

    def end_save(self, save: Save, keep: bool = True) -> int:
        """Returns how many of its leading blocks are cached, and forgets any that it added after.

        The scheduler hears only of the leading ones, so it would never drop the others.
        """
        with self._lock:
            if save not in self._saves:
                return 0
            self._saves.remove(save)
            kept = list(takewhile(self._cached.__contains__, save.hashes)) if keep else []
            for digest in reversed(kept):  # a block is of no use without those before it
                self._cached.move_to_end(digest)
                save.added.pop(digest, None)
            self._forget(h for h, entry in save.added.items() if self._cached.get(h) is entry)
            return len(kept)

    async def add_to_swap(self, attempt: int, buffer: Any, is_live: Callable[[], bool]) -> None:
        """Evicts cached blocks if it must. `is_live` turns false before `end_swap` is called."""
        await self._on_writer(lambda: self._add_to_swap(attempt, buffer, is_live))

    def swapped_slots(self, attempt: int) -> list[int]:
        return self._swapped.get(attempt, [])

    def end_swap(self, attempt: int) -> None:
        with self._lock:
            self._give_back(self._swapped.pop(attempt, ()))

    async def stop(self) -> None:
        await asyncio.to_thread(self._writer.shutdown, cancel_futures=True)

    async def _on_writer(self, job: Callable[[], int]) -> int:
        return await asyncio.get_running_loop().run_in_executor(self._writer, job)

    def _add(self, save: Save, hashes: Sequence[int], buffer: Any) -> int:
        with self._lock:
            room = min(self._room(), self.max_cached - len(self._cached))
            slots = self._take(min(self._addable(save, hashes), room))
        if not slots:
            return 0
        added = 0
        try:
            self.pool.write(buffer[: len(slots)], slots)
            with self._lock:
                added = self._addable(save, hashes[: len(slots)])
                for digest, slot in zip(hashes, slots[:added], strict=False):
                    if digest in self._cached:  # another copy was first
                        self._give_back([slot])
                    else:
                        self._cached[digest] = save.added[digest] = HostBlock(slot)
        finally:
            with self._lock:
                self._give_back(slots[added:])
        return added

    def _addable(self, save: Save, hashes: Sequence[int]) -> int:
        if save not in self._saves:
            return 0
        return next((i for i, digest in enumerate(hashes) if digest in save.dropped), len(hashes))

    def _add_to_swap(self, attempt: int, buffer: Any, is_live: Callable[[], bool]) -> int:
        with self._lock:
            if not is_live():
                return 0
            if len(buffer) > self._room() + len(self._cached):
                raise SequenceError(
                    f"out of host memory: swaps may take {self.pool.slots} blocks; "
                    "raise --host-swap-gib"
                )
            while self._room() < len(buffer):
                self._forget([next(iter(self._cached))])
            slots = self._take(len(buffer))
            self._swapped.setdefault(attempt, []).extend(slots)
        self.pool.write(buffer, slots)
        return len(slots)

    def _room(self) -> int:
        return self.pool.slots - self._used + len(self._free)

    def _take(self, count: int) -> list[int]:
        slots = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        first, self._used = self._used, self._used + count - len(slots)
        return [*slots, *range(first, self._used)]

    def _forget(self, hashes: Iterable[int]) -> None:
        self._give_back([self._cached.pop(digest).block for digest in hashes])

    def _give_back(self, slots: Iterable[int]) -> None:
        for slot in slots:
            heapq.heappush(self._free, slot)
