"""Keeps Python itself from pausing a process that relays tokens."""

import gc
import sys


def tune_interpreter() -> None:
    """Call it once the process has started up."""
    # Requests leave no cycles, so collections find little and should be rare and short.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    # The loop gives up the GIL at every system call. This is how long a thread may then keep it.
    sys.setswitchinterval(0.0005)
