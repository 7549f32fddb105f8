"""Keeps Python itself from pausing a process that relays tokens."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import ClassVar

_CHECK_S = 1.0
# These are blocks of Python's allocator, about one for each object.
BLOCKS_AN_HTTP_REQUEST = 2_000  # with its connection, its JSON and an answer of some length
_SPARE_BLOCKS = 500_000
_NEVER = 2**31 - 1


def tune_interpreter() -> None:
    """Call it once the process has started up."""
    # Young collections then see few enough objects to take less time than a step.
    gc.collect()
    gc.freeze()
    gc.set_threshold(2_000, 5)
    # The loop gives up the GIL at every system call. This is how long a thread may then keep it.
    sys.setswitchinterval(0.0005)


async def collect_only_garbage(count_live: Callable[[], int], blocks_each: int = 1) -> None:
    """While it runs, a full collection is made only if memory outgrows what is live.

    Python would make one each time a queue has grown by a quarter. With a long queue that stops
    every stream for most of a second, and finds nothing, since requests leave no cycles.
    """
    with _Heap.explained_by(lambda: blocks_each * count_live()):
        base = _Heap.unexplained_blocks()
        while True:
            await asyncio.sleep(_CHECK_S)
            if _Heap.unexplained_blocks() > base + _SPARE_BLOCKS:
                gc.collect()
                base = max(base, _Heap.unexplained_blocks())


class _Heap:
    """The process has one, which several services may share, as the workers of a pair do."""

    _users: ClassVar[list[Callable[[], int]]] = []
    _usual_threshold = 0

    @classmethod
    @contextlib.contextmanager
    def explained_by(cls, count_blocks: Callable[[], int]) -> Iterator[None]:
        if not cls._users:
            cls._usual_threshold = gc.get_threshold()[2]
        cls._users.append(count_blocks)
        gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
        try:
            yield
        finally:
            cls._users.remove(count_blocks)
            if not cls._users:
                gc.set_threshold(*gc.get_threshold()[:2], cls._usual_threshold)

    @classmethod
    def unexplained_blocks(cls) -> int:
        return sys.getallocatedblocks() - sum(count() for count in cls._users)
