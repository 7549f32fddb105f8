"""Usage in the database, whoever stores it and in whatever order."""

import asyncio
import random
import time
from functools import partial

from baton.gateway.usage import store
from baton.gateway.usage.backlog import Backlog
from baton.gateway.usage.store import Query, read_usage
from scheduler_svc.server.usage.identity import Identity
from scheduler_svc.server.usage.log import Part, UsageLog
from tests.support.rigs.usage_rig import counts, summed

DAY_S = 86_400


def count(
    log,
    name,
    tokens,
    resumed=None,
    *,
    complete=False,
    choice=None,
    cached=0,
    ago_s=0,
    in_doubt=False,
):
    identity = Identity(name.encode(), f"{name} {choice}".encode())
    part = Part(identity, 100, cached, len(tokens), tokens, resumed, choice, complete, in_doubt)
    log.count("t", "m", part, time.time() - ago_s)
    log.list_part(part)


async def collect(database, *pages):
    backlog = Backlog(database)
    for page in pages:
        backlog.add(page)
        await backlog.write()
    assert not backlog


async def rows(database):
    return await database.read(partial(read_usage, Query()))


async def test_gateways_that_race_store_each_answer_once(database):
    rng, logs, pages, expected = random.Random(1), [UsageLog() for _ in range(3)], [], counts()
    for name in map(str, range(40)):
        choices = rng.choice([[None], [None], [0, 1, 2]])
        expected += counts(1, 100)
        for choice in choices:
            tokens, had, resumed = rng.randbytes(rng.randint(30, 60)), 0, None
            cell = logs[:3]
            for _ in range(rng.randint(0, 3)):
                sent = rng.randint(had + 1, had + 9)
                if rng.random() < 0.8:
                    count(rng.choice(cell), name, tokens[:sent], resumed, choice=choice)
                else:  # its scheduler was killed, and the answer goes on at another
                    logs += (cell := [UsageLog(), UsageLog()])
                resumed = had = rng.randint(had, sent)
            count(rng.choice(cell), name, tokens, resumed, complete=True, choice=choice)
            expected += counts(output=len(tokens))
        if rng.random() < 0.1:
            pages += (log.since(0) for log in logs[:3])
    pages += (log.since(0) for log in logs)
    await asyncio.gather(*(collect(database, *rng.sample(pages, len(pages))) for _ in range(3)))
    assert summed(await rows(database)) == expected


async def test_an_answer_counts_on_the_day_that_it_ended(database):
    log = UsageLog()
    count(log, "a", b"abc", ago_s=DAY_S)
    count(log, "a", b"abcde", 3, complete=True)
    await collect(database, log.since(0))
    (row,) = await rows(database)
    assert (row["day"], summed([row])) == (log.since(0).totals[1].day, counts(1, 100, 0, 5))


async def test_resumes_that_differ_or_find_their_own_prompt_cached_get_nothing_free(database):
    log = UsageLog()
    count(log, "a", b"abcde", cached=16)
    count(log, "a", b"aVWXY", 0, cached=96)
    count(log, "a", b"aVQRS", 2, cached=96)
    await collect(database, log.since(0))
    assert summed(await rows(database)) == counts(1, 100, 16, 5 + 4 + 3)


async def test_an_answer_that_is_cut_off_again_after_its_end_was_lost_counts_once(database):
    log = UsageLog()
    count(log, "a", b"ab")
    count(log, "a", b"abcdef", 2, complete=True, in_doubt=True)
    count(log, "a", b"abcde", 4)
    count(log, "a", b"abcdef", 5, complete=True)
    await collect(database, log.since(0))
    assert summed(await rows(database)) == counts(1, 100, 0, 6)


async def test_parts_past_the_limit_count_in_full(database):
    log = UsageLog()
    for _ in range(store.MAX_PARTS_OF_AN_ANSWER + 2):
        count(log, "a", b"abc", 0)
    await collect(database, log.since(0), log.since(0))
    assert summed(await rows(database)) == counts(3, 300, 0, 9)


async def test_parts_that_were_swept_are_not_taken_off_again(database, monkeypatch):
    log = UsageLog()
    count(log, "a", b"abc", ago_s=3 * DAY_S)
    count(log, "a", b"abcde", 3, complete=True, ago_s=3 * DAY_S)
    await collect(database, log.since(0))
    assert not await database.write(store.sweep_parts)
    monkeypatch.setattr(store, "JOIN_DAYS", 1)
    assert await database.write(store.sweep_parts)
    await collect(database, log.since(0))
    assert summed(await rows(database)) == counts(1, 100, 0, 5)


async def test_filters_and_pages_go_by_day_then_tenant_then_model(database):
    log, part = UsageLog(), Part(Identity(b"", b""), 2**40, 0, 1, b"", None, None, True)
    keys = [(day, tenant, model) for day in (1, 2, 3) for tenant in "ab" for model in "xy"]
    for day, tenant, model in reversed(keys):
        log.count(tenant, model, part, (day - 1) * DAY_S)
    await collect(database, log.since(0))

    async def found(**query):
        rows = await database.read(partial(read_usage, Query(**query)))
        assert all(row["prompt_tokens"] == 2**40 for row in rows)
        return [(int(row["day"][-2:]), row["tenant"], row["model"]) for row in rows]

    assert await found() == keys
    assert await found(since="1970-01-02", until="1970-01-02") == keys[4:8]
    assert await found(tenant="b", model="x") == keys[2::4]
    assert await found(after=("1970-01-01", "b", "x"), limit=3) == keys[3:6]
