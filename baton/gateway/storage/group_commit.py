"""Lets many small writes share one transaction, and so one wait for the disk."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from sqlalchemy import Connection

from baton.gateway.storage.database import Database
from baton.gateway.storage.errors import DatabaseUnavailable

T = TypeVar("T")

_MAX_GROUP = 256
_BYTES_A_SECOND = 4 * 2**20  # the least that a database which works is taken to write


class _Write(NamedTuple, Generic[T]):
    value: T
    size_bytes: int
    done: asyncio.Future[None]


class GroupCommit(Generic[T]):
    """What arrives during one transaction goes into the next."""

    def __init__(
        self,
        database: Database,
        work: Callable[[Connection, Sequence[T]], None],
        timeout_s: float,
    ) -> None:
        self._database = database
        self._work = work
        self._timeout_s = timeout_s
        self._waiting: deque[_Write[T]] = deque()
        self._task: asyncio.Task[None] | None = None

    async def write(self, value: T, size_bytes: int) -> None:
        """Returns once it is committed. Raises as `Database.write` does."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append(_Write(value, size_bytes, done))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write_all())
        await done

    async def _write_all(self) -> None:
        while group := self._take_group():
            try:
                await self._commit(group)
            except Exception as error:
                if isinstance(error, DatabaseUnavailable):  # the rest would wait as long again
                    group += self._waiting
                    self._waiting.clear()
                _settle(group, error)
            else:
                _settle(group, None)

    def _take_group(self) -> list[_Write[T]]:
        group: list[_Write[T]] = []
        size_bytes = 0
        while self._waiting and len(group) < _MAX_GROUP and size_bytes < _BYTES_A_SECOND:
            group.append(self._waiting.popleft())
            size_bytes += group[-1].size_bytes
        return group

    async def _commit(self, group: Sequence[_Write[T]]) -> None:
        values = [each.value for each in group]
        timeout_s = self._timeout_s + sum(each.size_bytes for each in group) // _BYTES_A_SECOND
        await self._database.write(lambda connection: self._work(connection, values), timeout_s)


def _settle(group: Sequence[_Write[T]], error: Exception | None) -> None:
    for done in (each.done for each in group if not each.done.cancelled()):
        if error:
            done.set_exception(error)
        else:
            done.set_result(None)
