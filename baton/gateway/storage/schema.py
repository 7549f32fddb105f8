"""Brings a database's tables to this release's version, and leaves a later release's alone."""

import logging
import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.storage.statements import lock

SCHEMA_VERSION = 1
MIGRATIONS = Path(__file__).with_name("migrations")
VERSION_TABLE = "alembic_version"

_READ_VERSION = text(f"SELECT version_num FROM {VERSION_TABLE}")
_alembic_lock = threading.Lock()  # it keeps a migration's context in globals

logging.getLogger("alembic").setLevel(logging.WARNING)  # it would list its plug-ins


def revision(version: int) -> str:
    """Alembic's name for it."""
    return f"{version:04}"


def is_current(connection: Connection) -> bool:
    """For a database that has the table of versions. Raises if its schema is newer."""
    found = connection.scalar(_READ_VERSION)
    if found not in (None, *map(revision, range(1, SCHEMA_VERSION + 1))):
        raise DatabaseUnavailable(
            f"its schema is version {found}, which is newer than this release's "
            f"{revision(SCHEMA_VERSION)}, so it is left untouched; upgrade Baton, or set "
            "--database to another"
        )
    return bool(found == revision(SCHEMA_VERSION))


def needs_migration(connection: Connection) -> bool:
    return not (inspect(connection).has_table(VERSION_TABLE) and is_current(connection))


def migrate(connection: Connection, version: int = SCHEMA_VERSION) -> None:
    """All or nothing, in the connection's transaction. Of several gateways, the first does it."""
    from alembic import command, config  # slow to import, and seldom needed

    lock(connection, "schema")
    if needs_migration(connection):
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with _alembic_lock:
            command.upgrade(settings, revision(version))
