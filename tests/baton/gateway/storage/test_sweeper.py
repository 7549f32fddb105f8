import asyncio

import pytest

from baton.config.settings import SettingError
from baton.gateway import ApiSettings
from baton.gateway.storage import sweeper
from baton.gateway.storage.responses import Conversation, ResponseStore
from baton.gateway.storage.tables.responses import responses
from tests.support.rigs.server_rig import until


async def test_it_rests_although_something_is_always_due(database, monkeypatch):
    monkeypatch.setattr(sweeper, "REST_S", 0.1)
    await database.write(lambda _: None)
    times_s = []

    async def sweep():
        times_s.append(asyncio.get_running_loop().time())
        return True

    async def has_swept_thrice():
        return len(times_s) >= 3

    task = asyncio.create_task(sweeper.Sweeper(database, [sweep]).run())
    await until(has_swept_thrice)
    task.cancel()
    assert times_s[2] - times_s[0] >= 0.19


async def test_one_sweep_brings_each_tenant_within_its_limit_however_far_over(database):
    store, empty = (
        ResponseStore(database, ApiSettings(max_responses=1)),
        Conversation(b"", 0, "", ""),
    )
    names = [*(("a", str(index)) for index in range(600)), ("b", "0"), ("b", "1")]
    await asyncio.gather(*(store.save(*name, b"{}", empty) for name in names))
    assert await store.sweep() and not await store.sweep()
    rows = await database.read(lambda each: each.execute(responses.select()).all())
    assert sorted(row.tenant for row in rows) == ["a", "b"]


@pytest.mark.parametrize("kind", ["file", "response"])
def test_a_retention_of_0_is_refused_since_it_would_keep_nothing(kind):
    with pytest.raises(SettingError, match=f"--{kind}-retention-days must be over 0"):
        ApiSettings(**{f"{kind}_retention_days": 0})
