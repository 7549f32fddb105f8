"""A database in a file that only its owner can read."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from sqlalchemy import Connection, QueuePool, create_engine

from baton.gateway.storage.backend import Backend
from baton.gateway.storage.errors import DatabaseUnavailable

_MAX_IDLE_LOG_BYTES = 16 * 2**20
_CHECKPOINT_WAIT_MS = 200


class Sqlite(Backend):
    max_writers = 1  # SQLite's own way to wait for a turn is to sleep and try again

    def __init__(self, path: Path) -> None:
        self.name = f"the SQLite file {path}"
        self.engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            max_overflow=-1,
            hide_parameters=True,
        )
        self._path = path

    def is_made(self) -> bool:
        return os.path.exists(self._path)

    def begin(self, connection: Connection, writes: bool, timeout_s: float) -> None:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {timeout_s * 1000:.0f}")
        # A reader that turns into a writer fails at once if another has written meanwhile.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    @contextlib.contextmanager
    def interrupter(self, connection: Connection) -> Iterator[Callable[[], None]]:
        yield _driver(connection).interrupt

    def erase_deleted(self) -> None:
        with self.engine.connect() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_WAIT_MS}")
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def _connect(self) -> sqlite3.Connection:
        if not self._path.is_absolute():
            raise DatabaseUnavailable("this user has no home folder; set --database")
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _locked(self._path.parent):
                _make_private(self._path)
                return _open(self._path)
        except OSError as error:
            cause = f"{self._path} cannot be written ({error.strerror}); set --database"
            raise DatabaseUnavailable(cause) from None


def _driver(connection: Connection) -> sqlite3.Connection:
    driver = connection.connection.driver_connection
    assert isinstance(driver, sqlite3.Connection)
    return driver


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Of two that switch a new file to WAL together, SQLite fails one without waiting."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _make_private(path: Path) -> None:
    """SQLite gives the files that it makes beside this one the same mode."""
    # Closing a file that SQLite has open would drop its locks, so only a new one is opened.
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    for each in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
        with contextlib.suppress(FileNotFoundError):
            if each.is_file() and each.stat().st_mode & 0o077:
                each.chmod(0o600)


def _open(path: Path) -> sqlite3.Connection:
    driver = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        if driver.execute("PRAGMA page_count").fetchone() == (0,):
            driver.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")
        driver.executescript(
            "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; "
            f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG_BYTES}"
        )
    except sqlite3.Error:
        driver.close()
        raise
    return driver
