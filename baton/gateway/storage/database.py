"""Runs transactions off the event loop, and keeps track of whether the database works."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection

from baton.gateway.storage import schema
from baton.gateway.storage.backend import MAX_CONNECTIONS, Backend
from baton.gateway.storage.errors import DatabaseTimeout, DatabaseUnavailable, first_line
from baton.gateway.storage.transaction import Transaction, on_current_schema
from baton.threads import off_loop

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 5.0
CHECK_S = 1.0

_MIGRATION_TIMEOUT_S = 600.0
_MIGRATION_WAIT_S = 30.0  # of a caller. A check that does not migrate ends much sooner
_FIRST_CHECK_S = 0.25
_SLOW_FAILURE_S = 1.0
_NONE = "this gateway has none; give it one with --database"


class Database:
    """`read` and `write` raise DatabaseUnavailable, and whatever their work raises."""

    def __init__(self, backend: Backend | None) -> None:
        self._backend = backend
        writers = backend.max_writers if backend else 0
        self._writers = asyncio.Semaphore(writers)
        self._readers = asyncio.Semaphore(MAX_CONNECTIONS - writers)
        self._failure: str | None = None if backend else _NONE
        self._hangs = False  # so callers are refused without a try, until a check succeeds
        self._is_open = False  # the last check found the schema current, and nothing failed since
        self._check: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    async def read(self, work: Callable[[Connection], T], timeout_s: float | None = None) -> T:
        """Calls `work` on a thread. It must not write."""
        return await self._submit(work, False, timeout_s or TIMEOUT_S)

    async def write(self, work: Callable[[Connection], T], timeout_s: float | None = None) -> T:
        """Calls `work` once, on a thread, and commits. It goes on if the caller is cancelled.

        After DatabaseUnavailable it may have been committed, if the failure came just then.
        """
        return await self._submit(work, True, timeout_s or TIMEOUT_S)

    @property
    def is_made(self) -> bool:
        """False until a SQLite file's first use, and with no database."""
        return self._backend is not None and (self._is_open or self._backend.is_made())

    async def wait_until_made(self) -> None:
        """For background work, which should not be the use that makes a SQLite file."""
        while not self.is_made:  # noqa: ASYNC110 - another process may make it
            await asyncio.sleep(CHECK_S)

    async def failure(self) -> DatabaseUnavailable | None:
        """What a transaction is likely to meet. It waits only at the first use, and briefly."""
        if self._backend and not self._is_open:
            check = self._start_check(self._backend)
            if self._failure is None:
                await asyncio.wait([check], timeout=_FIRST_CHECK_S)
        return DatabaseUnavailable(self._failure) if self._failure else None

    async def erase_deleted(self) -> None:
        """Call it after deleting what users have stored."""
        if backend := self._backend:
            async with self._writers:
                with contextlib.suppress(Exception):  # the next deletion tries again
                    await off_loop(backend.erase_deleted)

    async def watch(self) -> None:
        """Finds a failure before a request has to, and finds its end."""
        while self._backend:
            await self.wait_until_made()
            await asyncio.wait([self._start_check(self._backend)])
            await asyncio.sleep(CHECK_S)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._backend:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_S):
                    await off_loop(self._backend.engine.dispose)

    async def _submit(self, work: Callable[[Connection], T], writes: bool, timeout_s: float) -> T:
        if self._backend and self._hangs:
            self._start_check(self._backend)  # `watch` does not, until the file has been made
        if self._backend is None or self._hangs:
            raise DatabaseUnavailable(self._failure or _NONE)
        transaction = Transaction(self._backend, writes, timeout_s)
        return await asyncio.shield(self._start(self._run(self._backend, transaction, work)))

    async def _run(
        self, backend: Backend, transaction: Transaction, work: Callable[[Connection], T]
    ) -> T:
        try:
            if not self._is_open:
                await self._open(backend)
            turn = self._writers if transaction.writes else self._readers
            async with asyncio.timeout(transaction.timeout_s), turn:
                return await _on_thread(transaction, partial(on_current_schema, work))
        except TimeoutError:
            failure: DatabaseUnavailable = DatabaseTimeout(transaction.timeout_s)
        except DatabaseUnavailable as error:
            failure = error
        self._note_failure(backend, failure)
        raise failure

    async def _open(self, backend: Backend) -> None:
        check = self._start_check(backend)
        await asyncio.wait([check], timeout=_MIGRATION_WAIT_S)
        if not self._is_open:
            raise DatabaseUnavailable(self._failure or "it is being migrated; send it again later")

    def _start_check(self, backend: Backend) -> asyncio.Task[None]:
        if self._check is None or self._check.done():
            self._check = self._start(self._check_and_migrate(backend))
        return self._check

    async def _check_and_migrate(self, backend: Backend) -> None:
        clock = asyncio.get_running_loop().time
        start_s = clock()
        # A file that another program has locked can still be read.
        transaction = Transaction(backend, self._failure is not None, TIMEOUT_S)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                is_old = await _on_thread(transaction, schema.needs_migration)
            if is_old:
                await _on_thread(Transaction(backend, True, _MIGRATION_TIMEOUT_S), schema.migrate)
        except Exception as error:
            self._hangs = clock() - start_s > _SLOW_FAILURE_S
            self._note_failure(backend, _as_failure(error))
        else:
            if not self._is_open:
                log.info("%s %s", backend.name, "works again" if self._failure else "is in use")
            self._is_open, self._hangs, self._failure = True, False, None

    def _note_failure(self, backend: Backend, failure: DatabaseUnavailable) -> None:
        if self._failure is None:
            log.warning("%s cannot be used: %s", backend.name, failure.cause)
        self._is_open, self._failure = False, failure.cause

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # whoever waited for it may have left


async def _on_thread(transaction: Transaction, work: Callable[[Connection], T]) -> T:
    try:
        return await off_loop(partial(transaction.run, work))
    except asyncio.CancelledError:
        transaction.abandon()
        raise


def _as_failure(error: Exception) -> DatabaseUnavailable:
    if isinstance(error, DatabaseUnavailable):
        return error
    if isinstance(error, TimeoutError):
        return DatabaseTimeout(TIMEOUT_S)
    return DatabaseUnavailable(f"{type(error).__name__}: {first_line(error)}")
