"""Finds the database that --database names, or a cluster's own file."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_data_path
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from baton.config.settings import SettingError
from baton.gateway.settings import DATABASE_FORMS, NO_DATABASE
from baton.gateway.storage.backend import Backend
from baton.gateway.storage.postgres import Postgres
from baton.gateway.storage.sqlite import Sqlite

_MAX_NAME_CHARS = 200


def find_backend(database: str | None, addresses: Sequence[str]) -> Backend | None:
    """`addresses` tell this cluster from others. Touches nothing. Raises SettingError."""
    if database == NO_DATABASE:
        return None
    if not database:
        return Sqlite(default_path(addresses))
    try:
        url = make_url(database)
        if url.get_backend_name() != "sqlite":
            return Postgres(url)
    except (ArgumentError, ValueError):  # their messages may quote the password
        raise SettingError(f"--database must be {DATABASE_FORMS}") from None
    if not url.database or url.database == ":memory:" or url.host or url.query:
        raise SettingError("--database must name a file and no more, as sqlite:////data/baton.db")
    return Sqlite(Path(os.path.abspath(os.path.expanduser(url.database))))


def default_path(addresses: Sequence[str]) -> Path:
    """A file that is named for any of them will do, so that it is found after a cell is added."""
    folder = user_data_path("baton")
    paths = sorted(folder / f"{_file_name(address)}.db" for address in addresses)
    return next(filter(os.path.exists, paths), paths[0])


def _file_name(address: str) -> str:
    host, _, port = address.lower().rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host
    return quote(f"{host}-{port}", safe="")[-_MAX_NAME_CHARS:]
