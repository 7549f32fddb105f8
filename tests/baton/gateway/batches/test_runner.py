import asyncio
import sqlite3

from baton.gateway.batches import runner
from baton.gateway.batches.running.leases import LeasedLines
from baton.gateway.batches.store import batches
from baton.gateway.storage import sweeper
from scheduler_svc.core.settings import TenantSettings
from tests.support.rigs.batch_rig import echoes, ended, line, numbered, reach, run, start, texts
from tests.support.rigs.gateway_rig import TEXT, gateway
from tests.support.rigs.server_rig import serving, until


def live(model):
    return model.running + model.waiting


async def test_a_batch_fills_the_slots_and_not_the_queue(caller, rig, worker):
    worker.allow(0)
    batch = await start(caller.sdk, numbered(50))
    await rig.state(lambda model: live(model) >= 12)
    await asyncio.sleep(0.2)  # ten rounds, in which it must send no more
    assert live(await rig.state()) == 12
    worker.allow()
    assert await texts(caller.sdk, await ended(caller.sdk, batch)) == echoes(50)


async def test_the_lines_that_a_gateway_holds_are_bounded_in_bytes(
    caller, rig, worker, monkeypatch
):
    monkeypatch.setattr(runner, "MAX_HELD_BYTES", 25_000)
    worker.allow(0)
    batch = await start(
        caller.sdk, [line(str(n), prompt="x" * 6000, max_tokens=1) for n in range(9)]
    )
    await rig.state(lambda model: live(model) >= 3)
    await asyncio.sleep(0.2)
    assert live(await rig.state()) == 3
    worker.allow()
    assert (await ended(caller.sdk, batch)).request_counts.completed == 9


async def test_a_short_batch_does_not_wait_for_a_long_one(caller):
    sdk = caller.sdk
    long = await start(sdk, numbered(2000))
    assert await texts(sdk, await run(sdk, numbered(20, "short-"))) == echoes(20, "short-")
    assert (await sdk.batches.retrieve(long.id)).request_counts.completed < 1500


async def test_a_gateway_that_stops_gives_its_lines_back(rig, worker, monkeypatch):
    monkeypatch.setattr(batches, "LEASE_S", 3600)
    worker.allow(0)
    async with gateway(f"127.0.0.1:{rig.port}") as first:
        batch = await start(first.sdk, numbered(10))
        await rig.state(lambda model: live(model) == 10)
    worker.allow()
    async with gateway(f"127.0.0.1:{rig.port}") as second:
        assert await texts(second.sdk, await ended(second.sdk, batch)) == echoes(10)


async def test_the_lines_of_a_gateway_that_dies_are_taken_over(rig, worker, monkeypatch):
    monkeypatch.setattr(batches, "LEASE_S", 1)
    monkeypatch.setattr(LeasedLines, "give_back", lambda _: asyncio.sleep(0))
    worker.allow(0)
    async with gateway(f"127.0.0.1:{rig.port}") as first:
        batch = await start(first.sdk, numbered(10))
        await rig.state(lambda model: live(model) == 10)
    worker.allow()
    async with gateway(f"127.0.0.1:{rig.port}") as second:
        assert await texts(second.sdk, await ended(second.sdk, batch)) == echoes(10)


async def test_two_gateways_share_a_batch_and_run_each_line_once(tmp_path):
    async with serving() as one, serving() as two:
        workers = [await rig.worker(max_sequences=4, steps=0) for rig in (one, two)]
        shared = {"database": f"sqlite:///{tmp_path}/baton.db"}
        async with (
            gateway(f"127.0.0.1:{one.port}", **shared) as caller,
            gateway(f"127.0.0.1:{two.port}", **shared),
        ):
            batch = await start(caller.sdk, numbered(60))
            await until(lambda: all(worker.places for worker in workers))
            for worker in workers:
                worker.allow()
            assert await texts(caller.sdk, await ended(caller.sdk, batch)) == echoes(60)
        assert sum(len(worker.places) for worker in workers) == 60


async def test_beside_its_own_batch_a_tenant_under_its_limit_is_not_refused():
    async with serving(tenants={"acme": TenantSettings(requests_per_minute=60)}) as rig:
        await rig.worker()
        async with gateway(f"127.0.0.1:{rig.port}") as caller:
            sdk = caller.sdk.with_options(default_headers={"X-Baton-Tenant": "acme"})
            batch = await start(sdk, numbered(200))
            await reach(sdk, batch, lambda now: now.request_counts.completed >= 60)
            for _ in range(10):
                await asyncio.sleep(0.05)
                assert (await caller.post(TEXT, {"prompt": "a", "tenant": "acme"})).status == 200
            counts = (await sdk.batches.retrieve(batch.id)).request_counts
            assert counts.completed < 200 and not counts.failed


async def test_nothing_but_its_files_and_its_record_outlives_a_batch(
    rig, worker, tmp_path, monkeypatch
):
    monkeypatch.setattr(sweeper, "SWEEP_S", 0.02)
    path = tmp_path / "baton.db"
    async with gateway(f"127.0.0.1:{rig.port}", database=f"sqlite:///{path}") as caller:
        await run(caller.sdk, [*numbered(2), line("bad", prompt=5)])
        await run(caller.sdk, [*numbered(1500), "junk"])
        reader = sqlite3.connect(path)
        left = "SELECT number FROM batch_lines UNION ALL SELECT number FROM batch_results"
        await until(lambda: not reader.execute(left).fetchall())
        assert reader.execute("SELECT max(held_until_s) FROM files").fetchall() == [(0,)]
        assert len((await caller.sdk.batches.list()).data) == 2
        with reader:
            reader.execute("UPDATE batches SET ended_s = 1, sweep_s = 1")
        await until(lambda: not reader.execute("SELECT id FROM batches").fetchall())
        reader.close()
