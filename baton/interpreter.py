"""Keeps Python itself from pausing a process that relays tokens."""

import asyncio
import gc
import sys
from collections.abc import Callable

_CHECK_S = 1.0
_BLOCKS_A_REQUEST = 60  # of Python's allocator. A waiting request takes about 40.
_SPARE_BLOCKS = 500_000


def tune_interpreter() -> None:
    """Call it once the process has started up."""
    # Young collections then see few enough objects to take less time than a step.
    gc.collect()
    gc.freeze()
    gc.set_threshold(2_000, 5)
    # The loop gives up the GIL at every system call. This is how long a thread may then keep it.
    sys.setswitchinterval(0.0005)


async def collect_only_garbage(live_requests: Callable[[], int]) -> None:
    """While it runs, a full collection is made only if memory outgrows what the requests explain.

    Python would make one each time a queue has grown by a quarter. With a long queue that stops
    every stream for most of a second, and finds nothing, since requests leave no cycles.
    """
    usual = gc.get_threshold()[2]
    gc.set_threshold(*gc.get_threshold()[:2], 2**31 - 1)

    def unexplained() -> int:
        return sys.getallocatedblocks() - _BLOCKS_A_REQUEST * live_requests()

    try:
        base = unexplained()
        while True:
            await asyncio.sleep(_CHECK_S)
            if unexplained() > base + _SPARE_BLOCKS:
                gc.collect()
                base = max(base, unexplained())
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], usual)
