"""The blocks that a server has under Baton's hashes, and what the scheduler has yet to hear."""

from collections.abc import Iterable
from itertools import islice

from baton.v1 import worker_pb2 as pb

MAX_NEWS_HASHES = 2**16  # in one report


class CachedHashes:
    def __init__(self) -> None:
        self._copies: dict[int, int] = {}  # several engines, or blocks, may have the same tokens
        self._untold: dict[int, bool] = {}  # whether each was stored or removed
        self._cleared = True
        self._told_incomplete = True

    def add(self, hashes: Iterable[int]) -> None:
        for each in hashes:
            copies = self._copies[each] = self._copies.get(each, 0) + 1
            if copies == 1:
                self._note(each, stored=True)

    def remove(self, hashes: Iterable[int]) -> None:
        for each in hashes:
            self._copies[each] -= 1
            if not self._copies[each]:
                del self._copies[each]
                self._note(each, stored=False)

    def retell(self) -> None:
        """For a scheduler that knows nothing."""
        self._untold = dict.fromkeys(self._copies, True)
        self._cleared = self._told_incomplete = True

    def take_news(self, incomplete: bool) -> list[pb.CacheNews]:
        """A scheduler that has heard nothing guesses, so it need not be told to."""
        if not self._untold and incomplete == self._told_incomplete:
            return []
        changes, news = iter(self._untold.items()), list[pb.CacheNews]()
        while (part := list(islice(changes, MAX_NEWS_HASHES))) or not news:
            news.append(
                pb.CacheNews(
                    cleared=self._cleared and not news,
                    removed=[each for each, stored in part if not stored],
                    stored=[each for each, stored in part if stored],
                    incomplete=incomplete,
                )
            )
        self._untold, self._cleared, self._told_incomplete = {}, False, incomplete
        return news

    def _note(self, block_hash: int, stored: bool) -> None:
        if self._untold.pop(block_hash, None) is None:  # or else the two cancel out
            self._untold[block_hash] = stored
