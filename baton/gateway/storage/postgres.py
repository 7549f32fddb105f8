"""A database on a PostgreSQL server, which gateways on several machines can share."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

from sqlalchemy import URL, Connection, create_engine

from baton.gateway.storage.backend import MAX_CONNECTIONS, Backend

# Of libpq. The URL may set others, or these otherwise.
_PARAMETERS = {"application_name": "baton", "connect_timeout": "3", "client_encoding": "utf8"}


class Postgres(Backend):
    max_writers = MAX_CONNECTIONS - 2

    def __init__(self, url: URL) -> None:
        place = URL.create("postgresql", host=url.host, port=url.port, database=url.database)
        self.name = str(place)
        self.engine = create_engine(
            url.set(drivername="postgresql+psycopg", query=_PARAMETERS | dict(url.query)),
            pool_size=MAX_CONNECTIONS + 1,
            max_overflow=-1,
            hide_parameters=True,
        )

    def begin(self, connection: Connection, writes: bool, timeout_s: float) -> None:
        # So that a gateway that is frozen or cut off does not keep its locks.
        timeout_ms = round(2 * timeout_s * 1000)
        connection.exec_driver_sql(
            f"SELECT set_config('statement_timeout', '{timeout_ms}', true), "
            f"set_config('idle_in_transaction_session_timeout', '{timeout_ms}', true)"
        )

    @contextlib.contextmanager
    def interrupter(self, connection: Connection) -> Iterator[Callable[[], None]]:
        """A server that hangs would not take a request to cancel either."""
        driver = connection.connection.driver_connection
        assert driver is not None
        with socket.socket(fileno=os.dup(driver.fileno())) as duplicate:
            yield lambda: duplicate.shutdown(socket.SHUT_RDWR)

    def erase_deleted(self) -> None:
        """That is the server's autovacuum's job."""
