"""Makes, finds and ends batches."""

import time
from dataclasses import asdict, replace
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, cast, extract, func, insert, select, update

from baton.gateway.batches.records import (
    BATCH_ID,
    LIVE,
    UNFINISHED,
    Batch,
    BatchError,
    Status,
)
from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.settings import ApiSettings
from baton.gateway.storage.file_writer import check_room
from baton.gateway.storage.files import get_file, hold_file
from baton.gateway.storage.statements import lock
from baton.gateway.storage.tables.batches import batches

MAX_UNFINISHED_BATCHES = 100
MAX_KEPT_BATCHES = 100_000
LEASE_S = 15

# The database's clock, since those of two gateways may differ by more than a lease.
NOW_S = cast(extract("epoch", func.now()), BigInteger)


class Unfinished(NamedTuple):
    """What a gateway needs to know in order to work on a batch."""

    id: str
    tenant: str
    token: str
    priority: int
    endpoint: str
    model: str
    status: str


def create(connection: Connection, batch: Batch, settings: ApiSettings) -> Batch:
    """Raises ApiError."""
    lock(connection, f"batches of {batch.tenant}")
    file = get_file(connection, batch.tenant, batch.input_file_id)
    if file.purpose != "batch":
        raise invalid("input_file_id", f"names a file whose purpose is {file.purpose}, not batch")
    batch = replace(batch, input_bytes=file.size_bytes)
    _check_limits(connection, batch, settings.max_files_mib)
    check_room(connection, settings, batch.tenant, 0, 0)  # its results will not be refused
    connection.execute(insert(batches), asdict(batch))
    _hold_input(connection, batch)
    return batch


def get(connection: Connection, tenant: str, batch_id: str) -> Batch:
    """Raises a 404, which is the same for another tenant's batch as for none."""
    query = select(batches).where(batches.c.id == batch_id, batches.c.tenant == tenant)
    if not (BATCH_ID.fullmatch(batch_id) and (row := connection.execute(query).first())):
        message = f"there is no batch {shortened(batch_id)!r}"
        raise ApiError(404, "batch_not_found", message, param="batch_id")
    return Batch(**row._asdict())


def page(connection: Connection, tenant: str, after: str, limit: int) -> list[Batch]:
    """The newest first."""
    query = select(batches).where(batches.c.tenant == tenant)
    if after:
        query = query.where(batches.c.id < after)
    rows = connection.execute(query.order_by(batches.c.id.desc()).limit(limit))
    return [Batch(**row._asdict()) for row in rows]


def cancel(connection: Connection, tenant: str, batch_id: str) -> Batch:
    """Raises ApiError. Cancelling twice is no error."""
    get(connection, tenant, batch_id)
    stop(connection, batch_id, Status.CANCELLED)
    batch = get(connection, tenant, batch_id)
    if batch.outcome != Status.CANCELLED:
        message = f"the batch cannot be cancelled, since its status is {batch.status}"
        raise ApiError(409, "batch_not_cancellable", message)
    return batch


def stop(
    connection: Connection, batch_id: str, outcome: Status, errors: list[BatchError] | None = None
) -> None:
    """It takes no more results. Only the first outcome counts."""
    status = Status.CANCELLING if outcome is Status.CANCELLED else Status.FINALIZING
    live = update(batches).where(batches.c.id == batch_id, batches.c.status.in_(LIVE))
    stopped = {"status": status, "outcome": outcome, "stopped_s": time.time(), "token": ""}
    connection.execute(live.values(**stopped, errors=errors, due_s=0))


def change(connection: Connection, batch: Batch, **values: object) -> bool:
    """False, and nothing is changed: its status is no longer that of `batch`."""
    same = update(batches).where(batches.c.id == batch.id, batches.c.status == batch.status)
    return bool(connection.execute(same.values(values)).rowcount)


def release_input(connection: Connection, batch: Batch) -> None:
    """For when it is no longer being validated."""
    lock(connection, f"batches of {batch.tenant}")
    _hold_input(connection, batch)


def unfinished(connection: Connection, statuses: list[Status], limit: int) -> list[Unfinished]:
    """Each tenant's oldest, then each tenant's second and so on, but for those that are leased."""
    turn = func.row_number().over(partition_by=batches.c.tenant, order_by=batches.c.id)
    query = select(*(batches.c[name] for name in Unfinished._fields))
    query = query.where(batches.c.status.in_(statuses), batches.c.due_s <= NOW_S)
    rows = connection.execute(query.order_by(turn, batches.c.id).limit(limit))
    return [Unfinished(*row) for row in rows]


def overdue(connection: Connection) -> list[str]:
    is_overdue = batches.c.status.in_(LIVE) & (batches.c.expires_s <= time.time())
    return list(connection.scalars(select(batches.c.id).where(is_overdue).limit(100)))


def lease(connection: Connection, found: Unfinished) -> Batch | None:
    """Takes the job of validating it or of writing its files. None: another gateway was first."""
    is_free = (batches.c.status == found.status) & (batches.c.due_s <= NOW_S)
    taken = update(batches).where(batches.c.id == found.id, is_free).values(due_s=NOW_S + LEASE_S)
    row = connection.execute(taken.returning(batches)).first()
    return Batch(**row._asdict()) if row else None


def renew(connection: Connection, batch: Batch) -> bool:
    """False: the job is no longer needed."""
    return change(connection, batch, due_s=NOW_S + LEASE_S)


def _hold_input(connection: Connection, batch: Batch) -> None:
    """Several batches may have one file, and its tenant may delete it at any time."""
    readers = select(func.max(batches.c.expires_s)).where(
        batches.c.status == Status.VALIDATING, batches.c.input_file_id == batch.input_file_id
    )
    hold_file(connection, batch.input_file_id, connection.scalar(readers) or 0)


def _check_limits(connection: Connection, batch: Batch, max_input_mib: int) -> None:
    totals = select(func.count(), func.coalesce(func.sum(batches.c.input_bytes), 0))
    totals = totals.where(batches.c.tenant == batch.tenant)
    count, input_bytes = connection.execute(totals.where(batches.c.status.in_(UNFINISHED))).one()
    advice = "wait for one to end, or cancel one"
    if count >= MAX_UNFINISHED_BATCHES:
        raise _over_limit(f"has {count:,} unfinished batches, which is the limit; {advice}")
    if input_bytes + batch.input_bytes > max_input_mib * 2**20:
        limit = f"the --max-files-mib of {max_input_mib:,}"
        raise _over_limit(f"would have more than {limit} in unfinished batches; {advice}")
    kept = select(func.count()).where(batches.c.tenant == batch.tenant)
    if connection.execute(kept).scalar_one() >= MAX_KEPT_BATCHES:
        raise _over_limit(f"has {MAX_KEPT_BATCHES:,} batches; wait for the oldest to be deleted")


def _over_limit(cause: str) -> ApiError:
    return ApiError(429, "batch_limit_exceeded", f"this tenant {cause}", retry_after_s=10)
