"""Each tenant's files. Their content is in the database, so that all gateways have it."""

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, delete, select, update

from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.http.paging import PageRequest
from baton.gateway.settings import ApiSettings
from baton.gateway.storage.database import Database
from baton.gateway.storage.file_writer import FILE_ID, FileWriter, StoredFile
from baton.gateway.storage.tables.files import file_chunks, files

_CHUNKS_A_DELETION = 8
_FILES_A_SWEEP = 1000
_COLUMNS = [files.c[name] for name in StoredFile._fields]


class Page(NamedTuple):
    files: list[StoredFile]
    has_more: bool


class FileStore:
    """Its methods raise ApiError, of which DatabaseUnavailable is one."""

    def __init__(self, database: Database, settings: ApiSettings) -> None:
        self._database = database
        self._settings = settings

    def writer(
        self, tenant: str, *, is_limited: bool = True, expected_bytes: int = 0
    ) -> FileWriter:
        """For `async with`. What is not limited still counts against later uploads."""
        return FileWriter(self._database, self._settings, tenant, is_limited, expected_bytes)

    async def get(self, tenant: str, file_id: str) -> StoredFile:
        return await self._database.read(partial(get_file, tenant=tenant, file_id=file_id))

    async def page(self, tenant: str, purpose: str, request: PageRequest) -> Page:
        """An empty `purpose` is any."""
        after, limit, newest_first = request
        query = select(*_COLUMNS).where(_is_visible(tenant)).limit(limit + 1)
        query = query.order_by(files.c.id.desc() if newest_first else files.c.id)
        if purpose:
            query = query.where(files.c.purpose == purpose)
        if after:
            if not FILE_ID.fullmatch(after):
                raise invalid("after", "must be the id of a file")
            query = query.where(files.c.id < after if newest_first else files.c.id > after)
        rows = await self._database.read(lambda connection: connection.execute(query).all())
        return Page([StoredFile(*row) for row in rows[:limit]], len(rows) > limit)

    async def read(
        self, file_id: str, size_bytes: int, start_byte: int = 0
    ) -> AsyncIterator[bytes]:
        """Its content, a chunk at a time. The caller has checked whose it is."""
        while start_byte < size_bytes:
            chunk = await self._database.read(partial(_read_chunk, file_id, start_byte))
            start_byte += len(chunk)
            yield chunk

    async def delete(self, tenant: str, file_id: str) -> None:
        """It is gone at once for its tenant, and `sweep` deletes the content."""

        def expire(connection: Connection) -> None:
            get_file(connection, tenant, file_id)
            connection.execute(update(files).where(files.c.id == file_id).values(expires_s=0))

        await self._database.write(expire)

    async def sweep(self) -> bool:
        """Deletes files that have expired or were never finished. False: there were none."""
        query = select(files.c.id).where(_is_due()).limit(_FILES_A_SWEEP)
        due = await self._database.read(lambda connection: connection.scalars(query).all())
        for file_id in due:
            while await self._database.write(partial(_delete_some, file_id)):
                pass
        return bool(due)


def get_file(connection: Connection, tenant: str, file_id: str) -> StoredFile:
    """Raises a 404, which is the same for another tenant's file as for none."""
    query = select(*_COLUMNS).where(_is_visible(tenant), files.c.id == file_id)
    if not (FILE_ID.fullmatch(file_id) and (row := connection.execute(query).first())):
        raise _not_found(file_id)
    return StoredFile(*row)


def hold_file(connection: Connection, file_id: str, until_s: float) -> None:
    """Keeps its content until then, even if it is deleted or expires. 0 lets go of it."""
    connection.execute(update(files).where(files.c.id == file_id).values(held_until_s=until_s))


def _is_visible(tenant: str) -> ColumnElement[bool]:
    return and_(files.c.tenant == tenant, files.c.is_complete, files.c.expires_s > time.time())


def _is_due() -> ColumnElement[bool]:
    now_s = time.time()
    return and_(files.c.expires_s <= now_s, files.c.held_until_s <= now_s)


def _read_chunk(file_id: str, start_byte: int, connection: Connection) -> bytes:
    chunks = file_chunks.c
    query = select(chunks.start_byte, chunks.data).order_by(chunks.start_byte.desc()).limit(1)
    query = query.where(chunks.file_id == file_id, chunks.start_byte <= start_byte)
    row = connection.execute(query).first()
    if not (row and (data := bytes(row.data[start_byte - row.start_byte :]))):
        raise _not_found(file_id)
    return data


def _delete_some(file_id: str, connection: Connection) -> bool:
    """A little at a time, so that other writers get their turns. False: nothing is left."""
    row = select(files.c.id).where(files.c.id == file_id, _is_due()).with_for_update()
    if not connection.scalar(row):
        return False
    its = file_chunks.c.file_id == file_id
    first = select(file_chunks.c.start_byte).where(its).limit(_CHUNKS_A_DELETION)
    some = delete(file_chunks).where(its, file_chunks.c.start_byte.in_(first))
    if connection.execute(some).rowcount == _CHUNKS_A_DELETION:
        return True
    connection.execute(delete(files).where(files.c.id == file_id))
    return False


def _not_found(file_id: str) -> ApiError:
    message = f"there is no file {shortened(file_id)!r}; it may have been deleted, or have expired"
    return ApiError(404, "file_not_found", message, param="file_id")
