"""What an attached server has in its prefix cache: as it has said, or else by what it was sent."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.ledger import KvLedger, Listener
from scheduler_svc.core.messages import CacheNews


class ServerCache:
    def __init__(self, blocks: int, added: Listener, removed: Listener) -> None:
        # A prompt is held here while it runs, and then until the server's news of it is due.
        self._sent = KvLedger(blocks, (), added, removed)
        self._ended: deque[tuple[float, Sequence[int]]] = deque()
        self._stored: set[int] = set()
        self._most_stored = tuning.HASHES_A_BLOCK * blocks
        self._complete = False  # `_stored` is all that it has
        self._overflowed = False
        self._requests = self._counted_s = 0.0
        self._added, self._removed = added, removed

    @property
    def blocks(self) -> int:
        return len(self._stored) if self._complete else self._sent.cached_blocks

    def cached(self, hashes: Sequence[int], as_tokens: bool) -> int:
        """Leading blocks. The hashes of a passthrough are of its body, which no event names."""
        guess = self._sent.held if self._complete and as_tokens else self._sent.cached
        if not hashes or hashes[0] not in self._stored:
            return guess(hashes)
        stored = bisect_left(hashes, True, key=lambda digest: digest not in self._stored)
        return max(stored, guess(hashes))

    def common(self, hashes: Sequence[int]) -> int:
        """Leading blocks from which several conversations go on, as from a system prompt."""
        depth = common = 0
        for run, blocks in self._sent.root.path(hashes):
            depth += blocks
            is_new = depth == len(hashes) or hashes[depth] not in run.children
            if blocks == len(run.hashes) and len(run.children) + is_new >= tuning.COMMON_BRANCHES:
                common = depth
        return common

    def branches(self, hashes: Sequence[int]) -> int:
        """The different ways in which the prompts that it was sent go on from this prefix."""
        path = self._sent.root.path(hashes)
        if not path:
            return 0
        run, blocks = path[-1]
        return len(run.children) if blocks == len(run.hashes) else 1

    def recent_requests(self, now_s: float) -> float:
        return self._requests * float(
            0.5 ** ((now_s - self._counted_s) / tuning.RECENT_HALF_LIFE_S)
        )

    def note_sent(self, hashes: Sequence[int], now_s: float) -> None:
        self._release_ended(now_s)
        self._requests, self._counted_s = self.recent_requests(now_s) + 1, now_s
        if hashes:
            self._sent.acquire(hashes, len(hashes))
            self._sent.mark_written(hashes, len(hashes))

    def note_ended(self, hashes: Sequence[int], now_s: float) -> None:
        """Call it once for each `note_sent`."""
        if hashes:
            self._ended.append((now_s + tuning.CACHE_NEWS_DELAY_S * self._complete, hashes))
            self._release_ended(now_s)

    def read(self, news: CacheNews, now_s: float) -> None:
        self._release_ended(now_s)
        if news.cleared:
            self._remove(set(self._stored))
            self._overflowed = False
        self._remove(self._stored.intersection(news.removed))
        new = set(news.stored) - self._stored
        if len(self._stored) + len(new) <= self._most_stored:
            self._stored |= new
            self._added(list(new))
        else:
            self._overflowed = True
        self._complete = not (news.incomplete or self._overflowed)

    def clear(self) -> None:
        """For a server that has left, once all its prompts have ended."""
        self._release_ended(inf)
        self._sent.clear()
        self._remove(set(self._stored))

    def _release_ended(self, now_s: float) -> None:
        while self._ended and self._ended[0][0] <= now_s:
            _, hashes = self._ended.popleft()
            self._sent.release(hashes, len(hashes))

    def _remove(self, hashes: set[int]) -> None:
        self._stored -= hashes
        self._removed(list(hashes))
