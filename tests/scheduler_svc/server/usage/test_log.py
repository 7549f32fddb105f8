"""What a scheduler keeps for collectors, and its limits."""

import logging

from grpc import StatusCode

from baton.net.keys import bearer
from baton.v1.usage_pb2 import CollectUsageRequest
from baton.v1.usage_pb2_grpc import UsageServiceStub
from scheduler_svc.server import limits
from scheduler_svc.server.usage.identity import Identity
from scheduler_svc.server.usage.log import OTHER, Part, UsageLog
from tests.support.rigs.secured import ACME, KEYS, OPERATOR, WORKER, configured
from tests.support.rigs.server_rig import ask, serving

DAY_S = 86_400


def count(log, tenant="t", now_s=0, listed=False):
    part = Part(Identity(b"p", b"secret"), 5, 2, 3, b"abc", None, None, complete=not listed)
    log.count(tenant, "m", part, now_s)
    if listed:
        log.list_part(part)


def requests(page):
    return {(total.day, total.tenant): total.requests for total in page.totals}


def test_a_day_ends_at_midnight_utc_and_only_changes_are_sent():
    log = UsageLog()
    for now_s in (0, DAY_S - 0.001, DAY_S):
        count(log, now_s=now_s)
    first = log.since(0)
    count(log, now_s=DAY_S)
    assert requests(first) == {("1970-01-01", "t"): 2, ("1970-01-02", "t"): 1}
    assert requests(log.since(first.cursor)) == {("1970-01-02", "t"): 2}
    assert not log.since(log.cursor).totals


def test_pages_hold_everything_once_and_each_part_comes_with_its_total():
    log, cursor, numbers, totals, pages = UsageLog(), 0, [], {}, 0
    for number in range(3000):
        count(log, f"t{number % 1500}", listed=number % 2 == 0)
    while (page := log.since(cursor)).totals:
        assert {part.usage.tenant for part in page.parts} <= {each.tenant for each in page.totals}
        assert page.more == (page.cursor < log.cursor)
        numbers += (part.number for part in page.parts)
        cursor, totals, pages = page.cursor, totals | requests(page), pages + 1
    assert pages == 3 and len(numbers) == len(set(numbers)) == 1500
    assert len(totals) == 1500 and set(totals.values()) == {2}


def test_past_the_limits_no_token_of_today_goes_uncounted(monkeypatch):
    monkeypatch.setattr(limits, "MAX_USAGE_TOTALS", 2)
    monkeypatch.setattr(limits, "MAX_USAGE_PARTS_BYTES", 1100)
    log = UsageLog()
    count(log, "old")
    for tenant in "abcda":
        count(log, tenant, DAY_S, listed=True)
    page = log.since(0)
    assert {total.tenant: total.requests for total in page.totals} == {"a": 2, "b": 1, OTHER: 2}
    assert [part.usage.tenant for part in page.parts] == [OTHER, "a"]


def test_a_fingerprint_hides_its_tokens_and_keeps_their_order():
    mine, other = Identity(b"p", b"mine"), Identity(b"p", b"other")
    hidden = mine.fingerprint(b"a secret answer")
    assert hidden.startswith(mine.fingerprint(b"a secret"))
    assert hidden not in (b"a secret answer", other.fingerprint(b"a secret answer"))


async def test_only_the_usage_key_and_an_operator_s_may_collect(tmp_path):
    async with configured(tmp_path, usage_key="sk-usage", **KEYS) as rig:
        stub = UsageServiceStub(rig.channel())

        async def code(key, **fields):
            return await stub.CollectUsage(
                CollectUsageRequest(**fields), metadata=bearer(key)
            ).code()

        assert [await code(key) for key in ("sk-usage", OPERATOR)] == [StatusCode.OK] * 2
        assert {await code(key) for key in (ACME, WORKER)} == {StatusCode.PERMISSION_DENIED}
        assert await code("") is StatusCode.UNAUTHENTICATED
        assert await code(OPERATOR, wait_ms=60_001) is StatusCode.INVALID_ARGUMENT


async def test_a_stop_says_that_usage_is_lost_once_its_collector_has_gone(caplog):
    async with serving() as rig:
        await rig.worker()
        stub, many = UsageServiceStub(rig.channel()), rig.many()
        await many.run(ask("ab", max_tokens=2))
        page = await stub.CollectUsage(CollectUsageRequest(instance="another's", cursor=99))
        await many.run(ask("ab", max_tokens=2))
    assert [(total.requests, total.output_tokens) for total in page.totals] == [(1, 2)]
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert "no gateway collected the latest usage, so it is lost" in warnings
