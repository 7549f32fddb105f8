"""UsageService: what gateways call to collect usage."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from math import inf
from time import monotonic

from baton.v1 import usage_pb2 as pb
from scheduler_svc.server import checks, limits
from scheduler_svc.server.usage.meter import Meter

log = logging.getLogger(__name__)

_SEND_S = 0.5  # at a stop, for the calls to send the ends of their answers
_COLLECT_S = 2.0  # and then for a collector to take the rest
_ABSENT_S = 0.25  # a collector calls again at once, so one that has not by then is gone
_POLL_S = 0.005


class UsageService:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._stopping = asyncio.Event()
        self._collected = 0  # the furthest cursor that anyone has been given
        self._open_calls = 0
        self._answered_s = -inf

    async def CollectUsage(
        self, request: pb.CollectUsageRequest, _: object
    ) -> pb.CollectUsageResponse:
        checks.number("wait_ms", request.wait_ms, 0, limits.MAX_COLLECT_WAIT_MS)
        usage = self._meter.log
        self._open_calls += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(request.wait_ms / 1000):
                    await self._stopping.wait()
        finally:
            self._open_calls -= 1
        page = usage.since(request.cursor if request.instance == usage.instance else 0)
        page.last = self._stopping.is_set() and not page.more
        self._collected, self._answered_s = max(self._collected, page.cursor), monotonic()
        return page

    async def stop(self) -> None:
        """Call it once every request has been ended. It waits only while someone collects."""
        meter = self._meter
        await _until(lambda: not meter.uncharged, _SEND_S)
        for request in list(meter.uncharged):
            meter.charge(request)
        self._stopping.set()
        await _until(lambda: self._is_collected() or not self._has_collector(), _COLLECT_S)
        if not self._is_collected() and self._collected:
            log.warning("no gateway collected the latest usage, so it is lost")

    def _is_collected(self) -> bool:
        return self._collected >= self._meter.log.cursor

    def _has_collector(self) -> bool:
        return self._open_calls > 0 or monotonic() - self._answered_s < _ABSENT_S


async def _until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline_s = monotonic() + timeout_s
    while not condition() and monotonic() < deadline_s:  # noqa: ASYNC110 - it runs once, at a stop
        await asyncio.sleep(_POLL_S)
