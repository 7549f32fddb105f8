"""Deletes the lines and results of a batch that has ended, and in time the batch."""

import time
from functools import partial

from sqlalchemy import Connection, delete, func, select, update

from baton.gateway.batches.store.lines import PAGE_BYTES, PAGE_LINES, within
from baton.gateway.storage.database import Database
from baton.gateway.storage.tables.batches import batch_lines, batch_results, batches

_BATCHES_A_SWEEP = 1000
_PARTS = (
    (batch_lines, batch_lines.c.body, ()),
    (batch_results, batch_results.c.data, (batch_results.c.is_error == False,)),  # noqa: E712
    (batch_results, batch_results.c.data, (batch_results.c.is_error == True,)),  # noqa: E712
)


async def sweep(database: Database, retention_s: float) -> bool:
    """False: nothing was due."""
    query = select(batches.c.id).where(batches.c.sweep_s <= time.time()).limit(_BATCHES_A_SWEEP)
    due = await database.read(lambda connection: connection.scalars(query).all())
    for batch_id in due:
        while await database.write(partial(_delete_some, batch_id, retention_s)):
            pass
    return bool(due)


def _delete_some(batch_id: str, retention_s: float, connection: Connection) -> bool:
    """A little at a time, so that other writers get their turns. False: nothing is left."""
    it = batches.c.id == batch_id
    ended_s = connection.scalar(select(batches.c.ended_s).where(it).with_for_update())
    if ended_s is None:
        return False
    for table, data, conditions in _PARTS:
        its = (table.c.batch_id == batch_id, *conditions)
        sizes = select(table.c.number, func.length(data)).where(*its).order_by(table.c.number)
        if numbers := within(connection.execute(sizes.limit(PAGE_LINES)).all(), PAGE_BYTES):
            connection.execute(delete(table).where(*its, table.c.number <= numbers[-1]))
            return True
    if ended_s + retention_s <= time.time():
        connection.execute(delete(batches).where(it))
    else:
        connection.execute(update(batches).where(it).values(sweep_s=ended_s + retention_s))
    return False
