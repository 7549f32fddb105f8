"""Which workers have the longest prefix of a prompt, without asking each."""

from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from scheduler_svc.core import tuning

T = TypeVar("T")  # a worker


class PrefixIndex(Generic[T]):
    """It knows only a sample of the blocks, picked by their hashes, so all workers pick the same.

    That names the workers worth asking. Their ledgers have the exact count.
    """

    def __init__(self) -> None:
        self._holders: dict[int, tuple[T, ...]] = {}

    def add(self, holder: T, hashes: Iterable[int]) -> None:
        holders = self._holders
        for digest in _sample(hashes):
            holders[digest] = (holder, *holders.get(digest, ()))

    def remove(self, holder: T, hashes: Iterable[int]) -> None:
        holders = self._holders
        for digest in _sample(hashes):
            if (before := holders.pop(digest)) != (holder,):
                at = before.index(holder)
                holders[digest] = before[:at] + before[at + 1 :]

    def holders(self, hashes: Sequence[int]) -> tuple[T, ...]:
        """The one that got it last comes first."""
        found: tuple[T, ...] = ()
        low, high, probe = 0, len(hashes), 0  # most prompts are new, which their start tells
        while low < high:
            at = probe
            while at < high and hashes[at] % tuning.BLOCKS_A_SAMPLE:
                at += 1
            if at < high and (holders := self._holders.get(hashes[at])):
                found, low = holders, at + 1
            else:
                high = probe
            probe = (low + high) // 2
        return found


def _sample(hashes: Iterable[int]) -> list[int]:
    every = tuning.BLOCKS_A_SAMPLE
    return [digest for digest in hashes if not digest % every]
