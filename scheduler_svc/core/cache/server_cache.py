"""What an attached server has in its prefix cache: as it has said, or else by what it was sent."""

from bisect import bisect_left
from collections.abc import Sequence

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.ledger import KvLedger, Listener
from scheduler_svc.core.messages import CacheNews


class ServerCache:
    def __init__(self, blocks: int, added: Listener, removed: Listener) -> None:
        self._sent = KvLedger(blocks, (), added, removed)
        self._stored: set[int] = set()
        self._most_stored = tuning.HASHES_A_BLOCK * blocks
        self._complete = False  # `_stored` is all that it has
        self._added, self._removed = added, removed

    @property
    def blocks(self) -> int:
        return len(self._stored) if self._complete else self._sent.cached_blocks

    def cached(self, hashes: Sequence[int], as_tokens: bool) -> int:
        """Leading blocks. The hashes of a passthrough are of its body, which no event names."""
        stored = bisect_left(hashes, True, key=lambda digest: digest not in self._stored)
        return stored if self._complete and as_tokens else max(stored, self._sent.cached(hashes))

    def note_sent(self, hashes: Sequence[int]) -> None:
        self._sent.mark_cached(hashes[: self._sent.capacity])

    def read(self, news: CacheNews) -> None:
        if news.cleared:
            self._remove(set(self._stored))
        self._remove(self._stored.intersection(news.removed))
        new = set(news.stored) - self._stored
        fits = len(self._stored) + len(new) <= self._most_stored
        self._complete = fits and not news.incomplete
        if fits:
            self._stored |= new
            self._added(list(new))

    def clear(self) -> None:
        self._sent.clear()
        self._remove(set(self._stored))

    def _remove(self, hashes: set[int]) -> None:
        self._stored -= hashes
        self._removed(list(hashes))
