"""Things in the order of keys that change."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from operator import itemgetter
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_ITEM = itemgetter(2)


class SortedIndex(Generic[T]):
    """The lowest key comes first, and of equal keys the one that was set first."""

    def __init__(self) -> None:
        self._sorted: list[tuple[Any, int, T]] = []
        self._entries: dict[T, tuple[Any, int, T]] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._sorted)

    def __iter__(self) -> Iterator[T]:
        return map(_ITEM, self._sorted)

    def __reversed__(self) -> Iterator[T]:
        return map(_ITEM, reversed(self._sorted))

    def __getitem__(self, place: int) -> T:
        return self._sorted[place][2]

    def set(self, item: T, key: Any) -> bool:
        """Whether that was a change."""
        if entry := self._entries.get(item):
            if entry[0] == key:
                return False
            del self._sorted[bisect_left(self._sorted, entry)]
        entry = self._entries[item] = (key, next(self._serials), item)
        insort(self._sorted, entry)
        return True

    def discard(self, item: T) -> None:
        if entry := self._entries.pop(item, None):
            del self._sorted[bisect_left(self._sorted, entry)]
