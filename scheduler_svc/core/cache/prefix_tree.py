"""The hashed blocks on one worker, as a radix tree. A run of blocks with no fork is one node."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import eq


@dataclass(slots=True, eq=False)
class Run:
    """Hashes are chained, so two prompts that agree on one agree on all before it."""

    hashes: array[int]
    parent: Run | None = None
    children: dict[int, Run] = field(default_factory=dict)  # by their first hashes
    holders: int = 0  # each holds all of it
    written: int = 0  # leading blocks

    def path(self, hashes: Sequence[int]) -> list[tuple[Run, int]]:
        """From a root, the runs that the prompt goes through, and how many blocks of each."""
        run, depth, path = self, 0, []
        while depth < len(hashes) and (child := run.children.get(hashes[depth])):
            run, blocks = child, child._agreement(hashes, depth)
            path.append((run, blocks))
            if blocks < len(run.hashes):
                break
            depth += blocks
        return path

    def exact_path(self, hashes: Sequence[int]) -> list[tuple[Run, int]]:
        """Compares every hash. After a collision, prompts agree on one and not on all before it."""
        path, depth = self.path(hashes), 0
        for place, (run, blocks) in enumerate(path):
            given = array("Q", hashes[depth : depth + blocks])
            if given != run.hashes[:blocks]:
                return [*path[:place], (run, list(map(eq, given, run.hashes)).index(False))]
            depth += blocks
        return path

    def walk(self) -> Iterator[Run]:
        """All the runs below it."""
        stack = list(self.children.values())
        while stack:
            yield (run := stack.pop())
            stack += run.children.values()

    def extend(self, hashes: Sequence[int]) -> Run:
        child = self.children[hashes[0]] = Run(array("Q", hashes), self)
        return child

    def split(self, blocks: int) -> Run:
        """Gives its first blocks to a new parent, which it returns."""
        assert self.parent
        head = self.parent.extend(self.hashes[:blocks])
        head.holders, head.written = self.holders, min(self.written, blocks)
        del self.hashes[:blocks]
        self.written -= head.written
        self.parent, head.children[self.hashes[0]] = head, self
        return head

    def absorb_parent(self) -> None:
        """The opposite of `split`, for an only child."""
        head = self.parent
        assert head and head.parent
        self.hashes[:0] = head.hashes
        self.written += head.written
        self.parent, head.parent.children[self.hashes[0]] = head.parent, self

    def truncate(self, blocks: int) -> None:
        """Drops the rest, and all below it. With no blocks it leaves the tree."""
        if not blocks and self.parent:
            del self.parent.children[self.hashes[0]]
        del self.hashes[blocks:]
        self.written = min(self.written, blocks)
        self.children.clear()

    def _agreement(self, hashes: Sequence[int], depth: int) -> int:
        own, most = self.hashes, min(len(self.hashes), len(hashes) - depth)
        if own[most - 1] == hashes[depth + most - 1]:
            return most
        return bisect_left(range(most), True, key=lambda at: own[at] != hashes[depth + at])
