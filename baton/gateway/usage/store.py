"""Usage in the database. Storing the same twice, from any gateway, changes nothing."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, Select, Table, func, select, tuple_, union_all

from baton.gateway.storage import statements
from baton.gateway.storage.tables.usage import usage_overlaps, usage_parts, usage_totals
from baton.gateway.usage.overlaps import Overlaps, find_overlaps
from baton.gateway.usage.records import COUNTS, KEYS, Part, Total

JOIN_DAYS = 7
MAX_PARTS_OF_AN_ANSWER = 64
MAX_PARTS_OF_A_PROMPT = 4096
MAX_PROMPT_PARTS_BYTES = 2**24

_DAY_S = 86_400
_SWEEP_ROWS = 2000


class Query(NamedTuple):
    since: str | None = None  # these days are included
    until: str | None = None
    tenant: str | None = None
    model: str | None = None
    after: tuple[str, str, str] | None = None  # a day, a tenant and a model
    limit: int | None = None


def add_totals(totals: Collection[Total], connection: Connection) -> None:
    insert = statements.insert(connection, usage_totals)
    upsert = insert.on_conflict_do_update(
        index_elements=list(usage_totals.primary_key),
        set_={name: insert.excluded[name] for name in COUNTS},
        where=insert.excluded.requests > usage_totals.c.requests,
    )
    # In one order, so that two gateways cannot deadlock.
    connection.execute(upsert, [total._asdict() for total in sorted(totals)])


def add_parts(parts: Collection[Part], connection: Connection) -> None:
    """Call it after `add_totals`, since it takes off from those."""
    # An older one may have been stored and swept, and must not be taken off again.
    parts = [part for part in parts if part.ended_s > time.time() - JOIN_DAYS * _DAY_S]
    statements.lock(connection, "usage_parts")
    stored = _by_prompt(_load_parts(connection, {part.prompt_digest for part in parts}))
    changed: list[Part] = []
    change: Overlaps = Counter()
    for digest, arrived in _by_prompt(parts).items():
        if news := _news(stored[digest], arrived):
            changed += news.values()
            change.update(find_overlaps(({p.id: p for p in stored[digest]} | news).values()))
            change.subtract(find_overlaps(stored[digest]))
    if changed:
        upsert = statements.insert(connection, usage_parts).on_conflict_do_update(
            index_elements=list(usage_parts.primary_key), set_={"in_doubt": True}
        )
        connection.execute(upsert, [part._asdict() for part in changed])
    _add_overlaps(connection, change)


def sweep_parts(connection: Connection) -> bool:
    """Whether it deleted any. The extra day allows for gateways whose clocks differ."""
    key = usage_parts.primary_key.columns
    is_old = usage_parts.c.ended_s < time.time() - (JOIN_DAYS + 1) * _DAY_S
    oldest = select(*key).where(is_old).limit(_SWEEP_ROWS)
    return connection.execute(usage_parts.delete().where(tuple_(*key).in_(oldest))).rowcount > 0


def read_usage(query: Query, connection: Connection) -> list[dict[str, str | int]]:
    """A row for each day, tenant and model, in that order."""
    both = union_all(_matching(usage_totals, query, 1), _matching(usage_overlaps, query, -1))
    columns = both.subquery().c
    keys, sums = [columns[name] for name in KEYS], [func.sum(columns[name]) for name in COUNTS]
    used = func.sum(columns.requests + columns.output_tokens) > 0
    rows = select(*keys, *sums).group_by(*keys).having(used).order_by(*keys).limit(query.limit)
    return [
        dict(zip((*KEYS, *COUNTS), (*row[:3], *map(int, row[3:])), strict=True))
        for row in connection.execute(rows)
    ]


def _matching(table: Table, query: Query, sign: int) -> Select[tuple[object, ...]]:
    keys = [table.c[name] for name in KEYS]
    rows = select(*keys, *((table.c[name] * sign).label(name) for name in COUNTS))
    if query.since:
        rows = rows.where(table.c.day >= query.since)
    if query.until:
        rows = rows.where(table.c.day <= query.until)
    if query.tenant is not None:
        rows = rows.where(table.c.tenant == query.tenant)
    if query.model is not None:
        rows = rows.where(table.c.model == query.model)
    return rows.where(tuple_(*keys) > query.after) if query.after else rows


def _load_parts(connection: Connection, prompt_digests: Collection[bytes]) -> list[Part]:
    rows = select(*(usage_parts.c[name] for name in Part._fields))
    rows = rows.where(usage_parts.c.prompt_digest.in_(prompt_digests))
    return [Part(*row) for row in connection.execute(rows)]


def _by_prompt(parts: Collection[Part]) -> defaultdict[bytes, list[Part]]:
    groups = defaultdict(list)
    for part in parts:
        groups[part.prompt_digest].append(part)
    return groups


def _news(stored: Sequence[Part], arrived: Sequence[Part]) -> dict[tuple[str, int], Part]:
    """What is not stored yet, as far as it fits the limits. The rest stays counted in full."""
    known = {part.id: part for part in stored}
    of_answer = Counter(part.answer_digest for part in stored)
    size_bytes = sum(part.size_bytes for part in stored)
    news = {}
    for part in arrived:
        if before := known.get(part.id):
            is_news = part.in_doubt and not before.in_doubt
        elif is_news := (
            len(known) < MAX_PARTS_OF_A_PROMPT
            and of_answer[part.answer_digest] < MAX_PARTS_OF_AN_ANSWER
            and size_bytes + part.size_bytes <= MAX_PROMPT_PARTS_BYTES
        ):
            of_answer[part.answer_digest] += 1
            size_bytes += part.size_bytes
        if is_news:
            known[part.id] = news[part.id] = part
    return news


def _add_overlaps(connection: Connection, change: Overlaps) -> None:
    rows = [
        dict(zip(KEYS, key, strict=True)) | {name: change[(*key, name)] for name in COUNTS}
        for key in {key[:3] for key, count in change.items() if count}
    ]
    if rows:
        insert = statements.insert(connection, usage_overlaps)
        added = {name: usage_overlaps.c[name] + insert.excluded[name] for name in COUNTS}
        connection.execute(insert.on_conflict_do_update(index_elements=KEYS, set_=added), rows)
