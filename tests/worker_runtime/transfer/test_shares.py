import asyncio

from tests.support.fakes.worker_script import SECRET, share
from worker_runtime.transfer import shares


def open_ids(*orders):
    table = shares.Shares()
    for order in orders:
        table.add(order.share_blocks)
    return [share_id for share_id in range(10) if table.find(share_id, SECRET)]


def test_the_oldest_shares_end_when_there_are_too_many_or_too_many_blocks(monkeypatch):
    monkeypatch.setattr(shares, "MAX_SHARES", 3)
    monkeypatch.setattr(shares, "MAX_SHARED_BLOCKS", 10)
    assert open_ids(*(share(share_id, [1]) for share_id in range(5))) == [2, 3, 4]
    assert open_ids(*(share(share_id, range(4)) for share_id in range(5))) == [3, 4]


def test_a_secret_ends_on_time_and_no_later_than_the_limit(monkeypatch):
    table, now_s = shares.Shares(), 0
    monkeypatch.setattr(shares, "time", type("Clock", (), {"monotonic": lambda: now_s}))
    for share_id, lifetime_ms in enumerate([5000, float("inf"), float("nan"), 0]):
        table.add(share(share_id, [1], lifetime_ms).share_blocks)
    seen = {}
    for now_s in (4.9, 5, shares.MAX_LIFETIME_S):
        seen[now_s] = [share_id for share_id in range(4) if table.find(share_id, SECRET)]
    assert list(seen.values()) == [[0, 1], [1], []]


async def test_a_call_past_the_limit_does_not_wait(monkeypatch):
    monkeypatch.setattr(shares, "MAX_WAITING_CALLS", 2)
    monkeypatch.setattr(shares, "_WAIT_S", 600)
    table = shares.Shares()
    *waiting, refused = (asyncio.create_task(table.wait_for(1, SECRET)) for _ in range(3))
    assert await refused is None
    table.add(share(1, [1]).share_blocks)
    assert all(await asyncio.gather(*waiting))
