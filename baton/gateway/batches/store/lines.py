"""Shares out a batch's lines by leases, and takes exactly one result for each.

A lease only saves work. If two gateways run the same line, the first to delete it has its result
stored. Each transaction here first locks the batch's row, so they cannot deadlock.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from baton.gateway.batches.records import Batch, Line, Result, Status, Usage
from baton.gateway.batches.store import batches as batch_store
from baton.gateway.batches.store.batches import NOW_S
from baton.gateway.storage import statements
from baton.gateway.storage.tables.batches import batch_lines, batch_results, batches

# A transaction that moves more holds up SQLite's other writers, and takes memory.
PAGE_BYTES = 2**20
PAGE_LINES = 1000
LINE_OVERHEAD_BYTES = 4096  # an allowance for the objects of a line, however short it is


class Exchange(NamedTuple):
    """What a gateway has to say of the lines of one batch."""

    results: Sequence[Result] = ()
    renewed: Sequence[int] = ()
    released: Sequence[int] = ()
    wanted_lines: int = 0
    wanted_bytes: int = 0


def add(connection: Connection, batch: Batch, lines: Sequence[Line]) -> bool:
    """Those that an earlier try has added are left. False: it is no longer being validated."""
    if not batch_store.renew(connection, batch):
        return False
    if lines:
        # A lease is as long in bytes as this time is, so SQLite can write it in place.
        shared = {"batch_id": batch.id, "due_s": connection.scalar(select(NOW_S))}
        statement = statements.insert(connection, batch_lines).on_conflict_do_nothing()
        connection.execute(statement, [line._asdict() | shared for line in lines])
    return True


def exchange(connection: Connection, batch_id: str, offer: Exchange) -> list[Line] | None:
    """Returns the lines that it has leased. None: the batch is no longer in progress."""
    left = select(batches.c.total - batches.c.completed - batches.c.failed).with_for_update()
    left = left.where(batches.c.id == batch_id, batches.c.status == Status.IN_PROGRESS)
    if (unanswered := connection.scalar(left)) is None:
        return None
    if offer.results and _save(connection, batch_id, offer.results) == unanswered:
        batch_store.stop(connection, batch_id, Status.COMPLETED)
        return None
    _lease(connection, batch_id, offer.released, 0)
    _lease(connection, batch_id, offer.renewed, batch_store.LEASE_S)
    if offer.wanted_lines <= 0 or offer.wanted_bytes <= 0:
        return []
    return _claim(connection, batch_id, offer.wanted_lines, offer.wanted_bytes)


def within(sizes: Iterable[tuple[int, int]], most_bytes: int) -> list[int]:
    """Of lines' numbers and sizes, the numbers up to the one that reaches `most_bytes`."""
    numbers = []
    for number, size_bytes in sizes:
        numbers.append(number)
        if (most_bytes := most_bytes - size_bytes) <= 0:
            break
    return numbers


def results_after(
    connection: Connection, batch_id: str, is_error: bool, after: int
) -> list[tuple[int, bytes]]:
    """A page of numbers and data, in the order of the input file."""
    rows = batch_results.c
    theirs = (rows.batch_id == batch_id) & (rows.is_error == is_error) & (rows.number > after)
    sizes = select(rows.number, func.length(rows.data)).where(theirs).order_by(rows.number)
    if not (numbers := within(connection.execute(sizes.limit(PAGE_LINES)).all(), PAGE_BYTES)):
        return []
    query = select(rows.number, rows.data).where(theirs, rows.number <= numbers[-1])
    return [(number, data) for number, data in connection.execute(query.order_by(rows.number))]


def unanswered_after(connection: Connection, batch_id: str, after: int) -> list[tuple[int, str]]:
    """A page of numbers and custom ids, in the order of the input file."""
    rows = batch_lines.c
    query = select(rows.number, rows.custom_id).where(rows.batch_id == batch_id)
    query = query.where(rows.number > after).order_by(rows.number).limit(PAGE_LINES)
    return [(number, custom_id) for number, custom_id in connection.execute(query)]


def _save(connection: Connection, batch_id: str, results: Sequence[Result]) -> int:
    """Returns how many of them were the first for their line."""
    theirs = batch_lines.c.number.in_([result.number for result in results])
    gone = delete(batch_lines).where(batch_lines.c.batch_id == batch_id, theirs)
    numbers = set(connection.scalars(gone.returning(batch_lines.c.number)))
    if not (first := list({r.number: r for r in results if r.number in numbers}.values())):
        return 0
    rows = [{"number": r.number, "is_error": r.is_error, "data": r.data} for r in first]
    connection.execute(insert(batch_results).values(batch_id=batch_id), rows)
    failed = sum(result.is_error for result in first)
    usage = Usage(*map(sum, zip(*(result.usage for result in first), strict=True)))
    more = usage._asdict() | {"completed": len(first) - failed, "failed": failed}
    counts = {name: batches.c[name] + count for name, count in more.items()}
    connection.execute(update(batches).where(batches.c.id == batch_id).values(counts))
    return len(first)


def _claim(connection: Connection, batch_id: str, most_lines: int, most_bytes: int) -> list[Line]:
    rows = batch_lines.c
    sizes = select(rows.number, func.length(rows.body) + LINE_OVERHEAD_BYTES)
    sizes = sizes.where(rows.batch_id == batch_id, rows.due_s <= NOW_S).order_by(rows.number)
    if not (numbers := within(connection.execute(sizes.limit(most_lines)).all(), most_bytes)):
        return []
    _lease(connection, batch_id, numbers, batch_store.LEASE_S)
    query = select(*(rows[name] for name in Line._fields)).order_by(rows.number)
    query = query.where(rows.batch_id == batch_id, rows.number.in_(numbers))
    return [Line(*row) for row in connection.execute(query)]


def _lease(connection: Connection, batch_id: str, numbers: Sequence[int], for_s: int) -> None:
    if numbers:
        theirs = (batch_lines.c.batch_id == batch_id) & batch_lines.c.number.in_(numbers)
        connection.execute(update(batch_lines).where(theirs).values(due_s=NOW_S + for_s))
