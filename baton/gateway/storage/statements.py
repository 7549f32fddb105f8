"""What SQLite and PostgreSQL both can do, but standard SQL cannot say."""

import zlib

from sqlalchemy import Connection, Table, func, select
from sqlalchemy.dialects import postgresql, sqlite


def insert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_nothing`, `on_conflict_do_update` and `excluded`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def lock(connection: Connection, name: str) -> None:
    """Writers that lock the same name take turns, until they commit. In SQLite all writers do."""
    if connection.dialect.name != "sqlite":
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))
