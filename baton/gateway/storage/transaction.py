"""One transaction, which runs on a thread and can be given up from the event loop."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from baton.gateway.storage import schema
from baton.gateway.storage.backend import Backend
from baton.gateway.storage.errors import DatabaseTimeout, DatabaseUnavailable, first_line

T = TypeVar("T")


class Transaction:
    def __init__(self, backend: Backend, writes: bool, timeout_s: float) -> None:
        self.writes = writes
        self.timeout_s = timeout_s
        self._backend = backend
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None
        self._is_abandoned = False

    def run(self, work: Callable[[Connection], T]) -> T:
        """Blocks. Raises DatabaseUnavailable, unless the fault is the work's own."""
        try:
            with self._begin() as connection:
                result = work(connection)
                self._check_wanted()
                connection.commit()
                return result
        except (IntegrityError, DataError):
            raise
        except DBAPIError as error:
            raise DatabaseUnavailable(first_line(error.orig or error)) from None

    def abandon(self) -> None:
        """It will not commit, unless it has begun to."""
        with self._lock, contextlib.suppress(Exception):  # the connection may have just closed
            self._is_abandoned = True
            if self._interrupt:
                self._interrupt()

    @contextlib.contextmanager
    def _begin(self) -> Iterator[Connection]:
        """After a server's restart the pool's connections are stale, which one failure mends."""
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(self._connect())
            except DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                connection = stack.enter_context(self._connect())
            yield connection

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Connection]:
        self._check_wanted()
        backend = self._backend
        with backend.engine.connect() as connection, backend.interrupter(connection) as interrupt:
            self._set_interrupt(interrupt)
            try:
                self._check_wanted()
                backend.begin(connection, self.writes, self.timeout_s)
                yield connection
            finally:
                try:
                    connection.rollback()  # here, since it may hang too
                finally:
                    self._set_interrupt(None)

    def _set_interrupt(self, interrupt: Callable[[], None] | None) -> None:
        with self._lock:
            self._interrupt = interrupt

    def _check_wanted(self) -> None:
        if self._is_abandoned:
            raise DatabaseTimeout(self.timeout_s)


def on_current_schema(work: Callable[[Connection], T], connection: Connection) -> T:
    """A later release may have migrated the database since this gateway opened it."""
    if not schema.is_current(connection):
        raise DatabaseUnavailable("its schema has been replaced by an older one")
    return work(connection)
