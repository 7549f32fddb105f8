"""Pins host memory in the background, a segment at a time, so that nothing waits for it."""

import logging
import mmap
import threading
from collections.abc import Sequence

from worker_runtime.backend import HostBlocks, Pinner

log = logging.getLogger(__name__)


class BackgroundPinning:
    """A segment can be used before it is pinned. Its copies are then slower."""

    def __init__(self, pinner: Pinner, segments: Sequence[HostBlocks], at_start: int) -> None:
        self._pinner = pinner
        self._segments = segments
        self._at_start = self._wanted = at_start
        self._pinned = 0
        self._ended = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="kv-pin", daemon=True)
        self._thread.start()

    def want(self, segments: int) -> None:
        """Has at least this many leading segments pinned."""
        with self._changed:
            self._wanted = max(self._wanted, segments)
            self._changed.notify_all()

    def close(self) -> None:
        self._end()
        self._thread.join()
        for segment in self._segments[: self._pinned]:
            self._pinner.unpin(segment)
        self._pinned = 0

    def _run(self) -> None:
        try:
            while self._has_work():
                segment = self._segments[self._pinned]
                # Faults the pages in first, since steps cannot be launched while the driver pins.
                segment.reshape(-1)[:: mmap.PAGESIZE].max()
                self._pinner.pin(segment)
                self._pinned += 1
                if self._pinned == self._at_start:
                    log.info("pinned %.2f GiB of host memory", self._pinned_gib())
        except OSError as error:
            log.warning(
                "only %.2f GiB of host memory could be pinned (%s), so copies of the rest are "
                "slower: lower --host-cache-gib or --host-swap-gib",
                self._pinned_gib(),
                error,
            )
        finally:
            self._end()

    def _pinned_gib(self) -> float:
        return sum(segment.nbytes for segment in self._segments[: self._pinned]) / 2**30

    def _has_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._pinned < self._wanted)
            return not self._ended

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
