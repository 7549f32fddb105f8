"""A modelled worker's KV blocks. It shares no code with the accounting that it checks."""

from collections import OrderedDict
from collections.abc import Sequence

from scheduler_svc.sim.violation import require


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._private = 0
        self._holders: dict[int, int] = {}
        self._written: set[int] = set()
        self.is_written = self._written.__contains__
        self.is_held = self._holders.__contains__
        self.cache: OrderedDict[int, None] = OrderedDict()  # written and unheld, oldest first

    @property
    def used(self) -> int:
        return self._private + len(self._holders)

    def allocate(self, hashes: Sequence[int], private: int) -> None:
        for digest in hashes:
            self._holders[digest] = self._holders.get(digest, 0) + 1
            self.cache.pop(digest, None)
        self._private += private
        require(self.used <= self._blocks, f"ordered to hold {self.used} of {self._blocks} blocks")
        if (excess := self.used + len(self.cache) - self._blocks) > 0:
            self.evict(excess)

    def free(self, hashes: Sequence[int], private: int) -> None:
        self._private -= private
        for digest in reversed(hashes):
            self._holders[digest] -= 1
            if not self._holders[digest]:
                del self._holders[digest]
                if digest in self._written:
                    self.cache[digest] = None

    def name(self, hashes: Sequence[int]) -> None:
        """As many private blocks, which are written, get these hashes."""
        self._private -= len(hashes)
        self.allocate(hashes, 0)
        self.write(hashes)

    def demote(self, hashes: Sequence[int]) -> None:
        for digest in filter(self.cache.__contains__, hashes):
            self.cache.move_to_end(digest, last=False)

    def evict(self, blocks: int) -> None:
        for _ in range(blocks):
            self._written.remove(self.cache.popitem(last=False)[0])

    def write(self, hashes: Sequence[int]) -> None:
        self._written.update(hashes)

    def count_written(self, hashes: Sequence[int]) -> int:
        return sum(map(self._written.__contains__, hashes))

    def lacking(self, hashes: Sequence[int]) -> list[int]:
        """Those that are not written, as far as there is room for them."""
        return [digest for digest in hashes if digest not in self._written][: self._room(hashes)]

    def prefetch(self, hashes: Sequence[int]) -> int:
        """Writes those that it lacks, as far as there is room, and says how many."""
        lacking = self.lacking(hashes)
        unheld = [digest for digest in lacking if digest not in self._holders]
        del unheld[self._blocks - self.used :]
        self.evict(max(0, self.used + len(self.cache) + len(unheld) - self._blocks))
        self._written.update(self._holders.keys() & lacking, unheld)
        self.cache.update(dict.fromkeys(reversed(unheld)))
        return len(lacking)

    def _room(self, hashes: Sequence[int]) -> int:
        free = self._blocks - self.used
        return free if free >= len(hashes) else free + len(self._holders.keys() & hashes)

    def written_from(self, hashes: Sequence[int], block: int) -> int:
        """The first block from `block` on that is not written."""
        while block < len(hashes) and hashes[block] in self._written:
            block += 1
        return block
