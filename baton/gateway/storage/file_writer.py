"""Writes one file into the database a chunk at a time, within its tenant's limits."""

import contextlib
import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

from sqlalchemy import Connection, func, insert, or_, select, update

from baton.gateway.http.errors import ApiError
from baton.gateway.settings import ApiSettings
from baton.gateway.storage.database import Database
from baton.gateway.storage.errors import DatabaseTimeout, DatabaseUnavailable
from baton.gateway.storage.statements import lock
from baton.gateway.storage.tables.files import file_chunks, files

CHUNK_BYTES = 2**19
ABANDONED_S = 600.0  # an unfinished file that gets no chunk for this long is deleted
FILE_ID = re.compile("file-[0-9a-f]{32}")


class StoredFile(NamedTuple):
    id: str
    filename: str
    purpose: str
    size_bytes: int
    created_s: float
    expires_s: float


class FileWriter:
    """Nobody sees the file before `finish`, and leaving the block without that discards it."""

    def __init__(
        self,
        database: Database,
        settings: ApiSettings,
        tenant: str,
        is_limited: bool,
        expected_bytes: int,
    ) -> None:
        """A file whose `expected_bytes` would pass a limit is refused before any are written."""
        # The time comes first, so that an id says where a list goes on even if its file is gone.
        self.id = f"file-{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"
        self._database = database
        self._settings = settings
        self._tenant = tenant
        self._is_limited = is_limited
        self._expected_bytes = expected_bytes
        self._created_s = time.time()
        self._stored_bytes = 0
        self._buffer = bytearray()
        self._is_finished = False

    async def __aenter__(self) -> Self:
        await self._database.write(self._create)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not (self._is_finished or isinstance(error, DatabaseTimeout)):
            with contextlib.suppress(DatabaseUnavailable):  # then it expires by itself
                await self._database.write(self._discard)

    async def write(self, data: bytes) -> None:
        self._buffer += data
        if self._is_limited:
            check_file_size(self._stored_bytes + len(self._buffer), self._settings)
        while len(self._buffer) >= CHUNK_BYTES:
            await self._store_chunk()

    async def finish(
        self,
        filename: str,
        purpose: str,
        lifetime_s: float | None = None,
        also: Callable[[Connection, StoredFile], object] | None = None,
    ) -> StoredFile:
        """`also` runs in the transaction that makes it visible, and may raise to undo that."""
        await self.flush()

        def complete(connection: Connection) -> StoredFile:
            file = self.publish(connection, filename, purpose, lifetime_s)
            if also:
                also(connection, file)
            return file

        file = await self._database.write(complete)
        self._is_finished = True
        return file

    async def flush(self) -> None:
        if self._buffer:
            await self._store_chunk()

    def publish(
        self, connection: Connection, filename: str, purpose: str, lifetime_s: float | None = None
    ) -> StoredFile:
        """After `flush`, in place of `finish`, for a transaction of the caller's own."""
        retention_s = self._settings.file_retention_s
        expires_s = self._created_s + min(lifetime_s or retention_s, retention_s)
        size_bytes = self._stored_bytes
        file = StoredFile(self.id, filename, purpose, size_bytes, self._created_s, expires_s)
        self._update(connection, is_complete=True, **file._asdict())
        return file

    async def _store_chunk(self) -> None:
        chunk = bytes(self._buffer[:CHUNK_BYTES])
        await self._database.write(partial(self._append, self._stored_bytes, chunk))
        del self._buffer[:CHUNK_BYTES]
        self._stored_bytes += len(chunk)

    def _create(self, connection: Connection) -> None:
        lock(connection, f"files of {self._tenant}")
        self._check_limits(connection, more_files=1, more_bytes=self._expected_bytes)
        empty = StoredFile(self.id, "", "", 0, self._created_s, time.time() + ABANDONED_S)
        unseen = {"tenant": self._tenant, "is_complete": False, "held_until_s": 0}
        connection.execute(insert(files), empty._asdict() | unseen)

    def _append(self, start_byte: int, chunk: bytes, connection: Connection) -> None:
        lock(connection, f"files of {self._tenant}")
        self._check_limits(connection, more_bytes=len(chunk))
        size_bytes = start_byte + len(chunk)
        self._update(connection, size_bytes=size_bytes, expires_s=time.time() + ABANDONED_S)
        row = {"file_id": self.id, "start_byte": start_byte, "data": chunk}
        connection.execute(insert(file_chunks), row)

    def _update(self, connection: Connection, **values: object) -> None:
        live = update(files).where(files.c.id == self.id, files.c.expires_s > time.time())
        if not connection.execute(live.values(values)).rowcount:
            message = f"less than {CHUNK_BYTES // 1024} KiB of the file came in {ABANDONED_S:g} s"
            raise ApiError(408, "body_timeout", message)

    def _discard(self, connection: Connection) -> None:
        unfinished = update(files).where(files.c.id == self.id, ~files.c.is_complete)
        connection.execute(unfinished.values(expires_s=0))

    def _check_limits(
        self, connection: Connection, more_files: int = 0, more_bytes: int = 0
    ) -> None:
        if self._is_limited:
            check_room(connection, self._settings, self._tenant, more_files, more_bytes)


def check_room(
    connection: Connection, settings: ApiSettings, tenant: str, more_files: int, more_bytes: int
) -> None:
    """Uploads that are under way count, so that several at once cannot pass a limit."""
    now_s = time.time()
    is_kept = or_(files.c.expires_s > now_s, files.c.held_until_s > now_s)
    totals = select(func.count(), func.coalesce(func.sum(files.c.size_bytes), 0))
    count, size_bytes = connection.execute(totals.where(files.c.tenant == tenant, is_kept)).one()
    if count + more_files > settings.max_files:
        raise _over_quota(f"has {count:,} files, and --max-files is {settings.max_files:,}")
    if size_bytes + more_bytes > settings.max_files_mib * 2**20:
        raise _over_quota(f"would pass the --max-files-mib of {settings.max_files_mib:,}")


def check_file_size(size_bytes: int, settings: ApiSettings) -> None:
    if size_bytes > settings.max_file_mib * 2**20:
        message = f"the file is over the --max-file-mib of {settings.max_file_mib:,}; split it"
        raise ApiError(413, "file_too_large", message, param="file")


def _over_quota(cause: str) -> ApiError:
    """Not a 429, which clients would send again, file and all."""
    return ApiError(413, "storage_limit_exceeded", f"this tenant {cause}; delete some files")
