"""What differs between the kinds of database."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from sqlalchemy import Connection, Engine

MAX_CONNECTIONS = 8


class Backend(ABC):
    """All but `is_made` block, and so run on a transaction's thread."""

    name: str  # for the log, so with no password
    engine: Engine
    max_writers: int

    def is_made(self) -> bool:
        """False: nothing has been stored yet, and a connection would make the database."""
        return True

    @abstractmethod
    def begin(self, connection: Connection, writes: bool, timeout_s: float) -> None:
        """Runs a transaction's first statement, which fails if the connection is stale."""

    @abstractmethod
    def interrupter(self, connection: Connection) -> AbstractContextManager[Callable[[], None]]:
        """Gives what another thread calls, inside the block, to end a statement that hangs."""

    @abstractmethod
    def erase_deleted(self) -> None:
        """Leaves no copy of deleted rows on the disk, as far as a client can see to that."""
