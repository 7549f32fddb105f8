"""Each tenant's stored responses."""

import asyncio
import re
import time
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Executable, and_, delete, false, func, select

from baton.gateway.settings import ApiSettings
from baton.gateway.storage.database import Database
from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.storage.group_commit import GroupCommit
from baton.gateway.storage.statements import insert
from baton.gateway.storage.tables.responses import responses

SAVE_TIMEOUT_S = 2.0  # a caller is waiting, for an answer that is ready

_ID = re.compile("[!-~]{1,200}")  # a caller may choose it, as its request_id
_INLINE_BYTES = 2**14  # so little is compressed sooner than a thread takes it up
_ROWS_A_DELETION, _BYTES_A_DELETION = 500, 16 * 2**20
_SIZES = select(responses.c.tenant, responses.c.id, responses.c.size_bytes).limit(_ROWS_A_DELETION)


class _Size(NamedTuple):
    tenant: str
    id: str
    size_bytes: int


class Conversation(NamedTuple):
    """All turns up to the end of one response."""

    items: bytes  # JSON Lines
    input_bytes: int  # those of `items` that come before that response's output
    session_id: str
    cell_key: str


class ResponseStore:
    """Its methods raise DatabaseUnavailable. Another tenant's response is the same as none."""

    def __init__(self, database: Database, settings: ApiSettings) -> None:
        self.database = database
        self._settings = settings
        self._saves = GroupCommit(database, _save_rows, SAVE_TIMEOUT_S)
        self._grown: set[str] = set()  # tenants that may have passed a limit

    async def save(
        self, tenant: str, response_id: str, response: bytes, conversation: Conversation
    ) -> None:
        """It replaces one with the same id."""
        now_s = time.time()
        packed = {"response": await _pack(response), "items": await _pack(conversation.items)}
        size_bytes = sum(map(len, packed.values()))
        row = conversation._asdict() | packed | {"tenant": tenant, "id": response_id}
        row |= {"created_s": now_s, "expires_s": now_s + self._settings.response_retention_s}
        await self._saves.write(row | {"size_bytes": size_bytes}, size_bytes)
        self._grown.add(tenant)

    async def response(self, tenant: str, response_id: str) -> bytes | None:
        query = select(responses.c.response).where(_is_visible(tenant, response_id))
        packed = await self.database.read(lambda connection: connection.scalar(query))
        return None if packed is None else await asyncio.to_thread(zlib.decompress, packed)

    async def conversation(self, tenant: str, response_id: str) -> Conversation | None:
        columns = [responses.c[name] for name in Conversation._fields]
        query = select(*columns).where(_is_visible(tenant, response_id))

        def read(connection: Connection) -> Conversation | None:
            row = connection.execute(query).first()
            return Conversation(zlib.decompress(row[0]), *row[1:]) if row else None

        return await self.database.read(read)

    async def delete(self, tenant: str, response_id: str) -> bool:
        """False: there was none."""
        statement = delete(responses).where(_is_visible(tenant, response_id))
        return await self.database.write(lambda each: each.execute(statement).rowcount > 0)

    async def sweep(self) -> bool:
        """Deletes those that have expired or must make room. False: there were none."""
        expired = _SIZES.where(responses.c.expires_s <= time.time())
        has_deleted = await self._delete_all(partial(_sizes, expired))
        for tenant in list(self._grown):
            self._grown.discard(tenant)
            try:
                has_deleted |= await self._delete_all(partial(self._excess, tenant))
            except DatabaseUnavailable:
                self._grown.add(tenant)
                raise
        return has_deleted

    async def _delete_all(self, find: Callable[[Connection], Sequence[_Size]]) -> bool:
        """Those that fall due meanwhile may be left. False: there were none."""
        has_deleted, may_be_more = False, True
        while may_be_more and (due := await self.database.read(find)):
            has_deleted, may_be_more = True, await self.database.write(partial(_delete_some, due))
        return has_deleted

    def _excess(self, tenant: str, connection: Connection) -> Sequence[_Size]:
        """The oldest, of those that the tenant has too many."""
        its = responses.c.tenant == tenant
        totals = select(func.count(), func.coalesce(func.sum(responses.c.size_bytes), 0))
        count, size_bytes = connection.execute(totals.where(its)).one()
        over_count = count - self._settings.max_responses
        over_bytes = size_bytes - self._settings.max_responses_mib * 2**20
        excess = []
        for row in _sizes(_SIZES.where(its).order_by(responses.c.created_s), connection):
            if over_count <= 0 and over_bytes <= 0:
                break
            excess.append(row)
            over_count, over_bytes = over_count - 1, over_bytes - row.size_bytes
        return excess


async def _pack(data: bytes) -> bytes:
    pack = partial(zlib.compress, data, zlib.Z_BEST_SPEED)
    return pack() if len(data) <= _INLINE_BYTES else await asyncio.to_thread(pack)


def _sizes(query: Executable, connection: Connection) -> Sequence[_Size]:
    return [_Size(*row) for row in connection.execute(query)]


def _is_visible(tenant: str, response_id: str) -> ColumnElement[bool]:
    if not _ID.fullmatch(response_id):
        return false()
    is_live = responses.c.expires_s > time.time()
    return and_(responses.c.tenant == tenant, responses.c.id == response_id, is_live)


def _save_rows(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    statement = insert(connection, responses)
    replaced = dict(statement.excluded.items())
    upsert = statement.on_conflict_do_update(index_elements=["tenant", "id"], set_=replaced)
    connection.execute(upsert, list({(row["tenant"], row["id"]): row for row in rows}.values()))


def _delete_some(rows: Sequence[_Size], connection: Connection) -> bool:
    """A little at a time, so that other writers get their turns. False: nothing is left."""
    deleted_bytes = 0
    for tenant, response_id, size_bytes in rows:
        one = and_(responses.c.tenant == tenant, responses.c.id == response_id)
        connection.execute(delete(responses).where(one))
        if (deleted_bytes := deleted_bytes + size_bytes) > _BYTES_A_DELETION:
            return True
    return len(rows) == _ROWS_A_DELETION
