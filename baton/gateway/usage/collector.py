"""Keeps asking every cell for its usage, and stores it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from math import inf
from typing import cast

from grpc import StatusCode

from baton.client import AsyncClient, BatonError
from baton.gateway.storage.database import Database
from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.usage.backlog import Backlog
from baton.net.tls import Tls
from baton.v1.usage_pb2 import CollectUsageRequest, CollectUsageResponse
from baton.v1.usage_pb2_grpc import UsageServiceStub

log = logging.getLogger(__name__)

INTERVAL_S = 2.0

_RETRY_S = 0.5
_CALL_TIMEOUT_S = 10.0
_PATIENCE_S = 2.0  # for a cell, when a report or a stop waits for it
_OUTAGES = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED)
_SILENT = "its scheduler does not answer"
_NO_KEY = "the gateway needs a --usage-key that its scheduler has too"
_PROBLEMS = {
    StatusCode.UNAUTHENTICATED: _NO_KEY,
    StatusCode.PERMISSION_DENIED: _NO_KEY,
    StatusCode.UNIMPLEMENTED: "its scheduler is of a release that counts none",
    **dict.fromkeys(_OUTAGES, _SILENT),
}


class _UsageClient(AsyncClient):
    async def collect(self, request: CollectUsageRequest, key: str | None) -> CollectUsageResponse:
        method = UsageServiceStub(self._channel).CollectUsage
        timeout_s = request.wait_ms / 1000 + _CALL_TIMEOUT_S
        return cast(CollectUsageResponse, await self._call(method, request, timeout_s, key))


class _Feed:
    """One cell's usage. It has its own connection, which outlasts that of the cell's requests."""

    def __init__(
        self, client: _UsageClient, read_key: Callable[[], str | None], backlog: Backlog
    ) -> None:
        self.problem = ""
        self._client = client
        self._read_key = read_key
        self._backlog = backlog
        self._instance, self._cursor = "", 0
        self._logged = ""
        self._task = asyncio.create_task(self._follow())

    async def catch_up(self) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                await self._collect(0)
        except TimeoutError:
            self.problem = _SILENT

    async def close(self) -> None:
        self._task.cancel()
        try:
            await self.catch_up()
        finally:
            await self._client.close()

    async def _follow(self) -> None:
        """A call is nearly always open, so that a scheduler that stops can answer it."""
        while True:
            if not await self._collect(INTERVAL_S):
                await asyncio.sleep(_RETRY_S if self.problem in ("", _SILENT) else INTERVAL_S)

    async def _collect(self, wait_s: float) -> bool:
        """Whether there is any use in asking again at once."""
        while not self._backlog.is_full:
            request = CollectUsageRequest(
                instance=self._instance, cursor=self._cursor, wait_ms=round(wait_s * 1000)
            )
            try:
                page = await self._client.collect(request, self._read_key())
            except BatonError as error:
                self._note(error)
                return False
            self._backlog.add(page)
            self._instance, self._cursor = page.instance, page.cursor
            self.problem, self._logged, wait_s = "", "", 0
            if not page.more:
                return not page.last
        return False

    def _note(self, error: BatonError) -> None:
        self.problem = _PROBLEMS.get(error.code, error.message)
        if error.code not in _OUTAGES and self.problem != self._logged:
            self._logged = self.problem
            log.warning("no usage is collected from %s: %s", self._client.address, self.problem)


class Collector:
    def __init__(
        self,
        addresses: Callable[[], Iterable[str]],
        tls: Tls | None,
        read_key: Callable[[], str | None],
        database: Database,
    ) -> None:
        self._addresses = addresses
        self._tls = tls
        self._read_key = read_key
        self._backlog = Backlog(database)
        self._feeds: dict[str, _Feed] = {}
        self._catching_up = asyncio.Lock()
        self._caught_up_s = -inf
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._open_feeds()
        self._tasks = [asyncio.create_task(job) for job in (self._follow_cells(), self._write())]

    async def catch_up(self) -> dict[str, str]:
        """Stores all that has been counted by now, but for the cells that it returns, with why.

        Raises DatabaseUnavailable.
        """
        asked_s = time.monotonic()
        async with self._catching_up:  # callers that wait here share the next round
            if self._caught_up_s < asked_s:
                began_s = time.monotonic()
                await asyncio.gather(*(feed.catch_up() for feed in self._feeds.values()))
                self._caught_up_s = began_s
        await self._backlog.write()
        return {address: feed.problem for address, feed in self._feeds.items() if feed.problem}

    async def stop(self) -> None:
        """Collects and stores once more."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(feed.close() for feed in self._feeds.values()))
        try:
            await self._backlog.write()
        except DatabaseUnavailable:
            log.warning("some usage was not stored, and is lost if its scheduler has stopped")

    def _open_feeds(self) -> None:
        for address in set(self._addresses()) - self._feeds.keys():
            with contextlib.suppress(BatonError):  # its certificates are being replaced
                client = _UsageClient(address, tls=self._tls)
                self._feeds[address] = _Feed(client, self._read_key, self._backlog)

    async def _follow_cells(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_S)
            self._open_feeds()
            for address in self._feeds.keys() - set(self._addresses()):
                await self._feeds.pop(address).close()

    async def _write(self) -> None:
        while True:
            await self._backlog.changed.wait()
            self._backlog.changed.clear()
            try:
                await self._backlog.write()
            except Exception as error:
                if not isinstance(error, DatabaseUnavailable):
                    log.exception("usage could not be stored")
                self._backlog.changed.set()
                await asyncio.sleep(INTERVAL_S)
