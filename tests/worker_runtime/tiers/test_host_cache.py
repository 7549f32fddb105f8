"""A toy worker saves blocks to its host memory and loads them, as ordered."""

import pytest

from baton.v1 import worker_pb2 as pb
from baton.worker.loop import block_copies
from tests.support.fakes.worker_script import batch, block_hashes, copy, drop, grant, place
from tests.support.rigs.tiers_rig import (
    DEVICE,
    HASHES,
    HOST,
    PROMPT,
    Gate,
    compute,
    empty_device,
    fetch,
    finish,
    gib,
    prompt_of,
    save,
)
from worker_runtime.tiers import orders
from worker_runtime.toy import reference_answer
from worker_runtime.toy.pool import ToyPool

OTHER = prompt_of(1)
OTHERS = block_hashes(OTHER)


@pytest.fixture
def start(scheduler):
    async def start(cache=12, swap=0, **settings):
        sizes = {"kv_tokens": 256, "host_cache_gib": gib(cache), "host_swap_gib": gib(swap)}
        worker = await scheduler.toy(**sizes | settings)
        await compute(worker)
        return worker

    return start


async def on_host(scheduler, worker):
    return list((await scheduler.rejoined(worker)).hello.host_cached_blocks)


@pytest.mark.parametrize("piece_bytes", [128, 512, 2**20])
async def test_a_prefix_comes_back_from_the_host_after_a_reconnect(
    scheduler, start, monkeypatch, piece_bytes
):
    monkeypatch.setattr(orders, "_PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(orders, "_LOAD_PIECE_BYTES", piece_bytes)
    worker = await start(cache=4, swap=3)
    budgets = worker.hello.budgets
    assert (budgets.host_cache_blocks, budgets.host_blocks) == (4, 3)
    assert budgets.max_host_cached_blocks == 7
    assert [await save(worker, HASHES[2:4]), await save(worker)] == [(2, 2), (6, 4)]
    await empty_device(worker)
    worker = await scheduler.rejoined(worker)
    assert list(worker.hello.host_cached_blocks) == HASHES[::-1]
    assert await fetch(worker, 1) == ((6, 6), 4)
    assert await fetch(worker, 2) == ((6, 0), 4)
    assert worker.copies[1].duration_ms > 0 and not worker.copies[1].error


async def test_a_save_changes_no_order_of_eviction(scheduler, start):
    worker = await start()
    await compute(worker, OTHER)
    await save(worker)
    assert list((await scheduler.rejoined(worker)).hello.cached_blocks) == [
        *HASHES[::-1],
        *OTHERS[::-1],
    ]


async def test_a_save_stops_at_a_block_that_is_not_written_yet(start):
    worker = await start()
    worker.order(place(1, OTHER))
    await worker.run_batch((1, 0, 40))
    assert await save(worker, OTHERS) == (2, 2)


async def test_a_full_host_takes_no_more_until_a_drop_before_the_copy_makes_room(start):
    worker = await start(cache=8)
    await compute(worker, OTHER)
    assert [await save(worker), await save(worker, OTHERS)] == [(6, 6), (2, 2)]
    worker.order(drop([*HASHES[2:], 404]), copy(1, OTHERS, HOST))
    assert await worker.copied(1) == (6, 4)
    await empty_device(worker)
    assert await fetch(worker, 2) == ((2, 2), 68)
    assert await fetch(worker, 3, prompt=OTHER) == ((6, 6), 4)


async def test_a_load_fills_only_blocks_that_a_sequence_holds(start):
    worker = await start()
    await save(worker)
    await empty_device(worker)
    worker.order(copy(1, HASHES, DEVICE), place(1, PROMPT[:40]), copy(2, HASHES, DEVICE))
    assert [await worker.copied(1), await worker.copied(2)] == [(0, 0), (2, 2)]
    assert await finish(worker, 1, PROMPT[:40]) == 8


async def test_a_block_evicted_during_a_save_is_not_kept(scheduler, start, monkeypatch):
    worker, gate = await start(), Gate(monkeypatch, ToyPool, "gather", "kv-save")
    worker.order(copy(1, HASHES, HOST))
    await gate.reached()
    await compute(worker, [5] * 200)  # 13 blocks of the 16
    gate.open()
    assert await worker.copied(1) == (3, 3)
    await empty_device(worker)
    assert await fetch(worker, 2) == ((3, 3), 52)


async def test_a_block_dropped_during_a_load_is_not_used(start, monkeypatch):
    worker = await start()
    await save(worker)
    await empty_device(worker)
    await compute(worker, OTHER)
    gate = Gate(monkeypatch, ToyPool, "from_host", "kv-load")
    worker.order(place(1, PROMPT), copy(1, HASHES, DEVICE))
    await gate.reached()
    worker.order(drop(HASHES[4:]))
    assert await save(worker, OTHERS) == (6, 6)  # into the slots that are being read
    gate.open()
    assert await worker.copied(1) == (4, 4)
    assert await finish(worker, 1) == 36


@pytest.mark.parametrize(("method", "thread"), [("gather", "kv-save"), ("into_host", "kv-host")])
async def test_a_drop_keeps_a_save_under_way_from_adding_the_block_or_any_after(
    scheduler, start, monkeypatch, method, thread
):
    worker, gate = await start(cache=6), Gate(monkeypatch, ToyPool, method, thread)
    worker.order(copy(1, HASHES, HOST))
    await gate.reached()
    worker.order(drop(HASHES[3:4]))
    await worker.settle()
    gate.open()
    assert await worker.copied(1) == (3, 3)
    assert await save(worker) == (6, 3)  # no slot was lost


async def test_a_save_that_the_epoch_cut_off_adds_nothing_later(scheduler, start, monkeypatch):
    worker, gate = await start(cache=6), Gate(monkeypatch, ToyPool, "into_host", "kv-host")
    worker.order(copy(1, HASHES, HOST))
    await gate.reached()
    worker = await scheduler.rejoined(worker)
    gate.open()
    await compute(worker, OTHER)
    assert await save(worker, OTHERS) == (6, 6)
    assert 1 not in worker.copies


async def test_a_load_for_a_released_sequence_leaves_its_blocks_next_holder_alone(
    start, monkeypatch
):
    worker = await start(kv_tokens=112)
    await save(worker)
    await empty_device(worker)
    gate = Gate(monkeypatch, ToyPool, "from_host", "kv-load")
    worker.order(place(1, PROMPT), copy(1, HASHES, DEVICE))
    await gate.reached()
    worker.order(pb.Order(release=1), place(2, OTHER))
    await worker.run_batch((2, 0, 99))
    gate.open()
    assert await worker.copied(1) == (0, 0)
    assert await finish(worker, 2, OTHER) == 1


async def test_a_load_waits_for_a_step_that_still_writes_its_blocks(start):
    worker = await start(kv_tokens=112, toy_step_ms=60)
    await save(worker)
    stop = reference_answer([3] * 107, 1, ignore_eos=True)
    worker.order(place(1, [3] * 107, stop_token_ids=stop), batch((1, 0, 107)), grant(1))
    await worker.answer(1)
    assert await fetch(worker, 1) == ((6, 6), 4)


async def test_loads_and_steps_go_on_while_a_save_is_stuck(start, monkeypatch):
    worker = await start()
    await save(worker)
    await empty_device(worker)
    await compute(worker, OTHER)
    gate = Gate(monkeypatch, ToyPool, "into_host", "kv-host")
    worker.order(copy(1, OTHERS, HOST))
    await gate.reached()
    assert await fetch(worker, 2) == ((6, 6), 4)
    gate.open()
    assert await worker.copied(1) == (6, 6)


async def test_a_swap_takes_back_its_room_though_nothing_was_dropped(scheduler, start):
    worker = await start(cache=2, swap=7)
    await save(worker)
    worker.order(place(1, OTHER), batch((1, 0, 100)))
    await worker.until(lambda: worker.tokens[1])
    worker.order(pb.Order(swap_out=1))
    await worker.next_update(1, "SWAPPED_OUT")
    await empty_device(worker)
    assert await fetch(worker, 1) == ((2, 2), 68)
    assert await save(worker) == (2, 0)
    worker.order(pb.Order(swap_in=1), grant(1))
    await worker.next_update(1, "SWAPPED_IN")
    assert await worker.answer(1) == reference_answer(OTHER, 8, ignore_eos=True)
    assert await save(worker) == (6, 4)


async def test_a_swap_past_the_whole_budget_fails_and_gives_its_room_back(start):
    worker = await start(cache=1, swap=5)
    worker.order(place(1, OTHER))
    await worker.run_batch((1, 0, 100))
    worker.order(pb.Order(swap_out=1))
    assert "raise --host-swap-gib" in (await worker.next_update(1, "FAILED")).error
    assert await save(worker) == (6, 6)


async def test_with_the_host_cache_off_a_save_borrows_nothing(start):
    worker = await start(cache=0, swap=100)
    assert not worker.hello.abilities.host_cache
    worker.order(copy(1, HASHES, HOST), copy(2, HASHES, pb.TIER_UNSPECIFIED), drop(HASHES))
    assert [await worker.copied(1), await worker.copied(2)] == [(0, 0)] * 2
    assert [worker.copies[1].error, worker.copies[2].error] == [
        "this worker has no host cache",
        "a copy goes to the device or to the host",
    ]


async def test_a_copy_that_raises_is_reported_and_keeps_nothing(scheduler, start, monkeypatch):
    worker, written, into_host = await start(), [], ToyPool.into_host

    def fail_the_second(*arguments):
        written.append(into_host(*arguments))
        assert len(written) < 2

    monkeypatch.setattr(orders, "_PIECE_BYTES", 256)
    monkeypatch.setattr(ToyPool, "into_host", fail_the_second)
    worker.order(copy(1, HASHES, HOST))
    assert await worker.copied(1) == (0, 0)
    assert worker.copies[1].error == "the engine raised AssertionError"
    assert await on_host(scheduler, worker) == []


async def test_a_copy_past_the_limit_is_refused_at_once(start, monkeypatch):
    monkeypatch.setattr(block_copies, "MAX_COPIES", 2)
    worker, gate = await start(), Gate(monkeypatch, ToyPool, "gather", "kv-save")
    worker.order(*(copy(copy_id, HASHES, HOST) for copy_id in (1, 2, 3)))
    assert await worker.copied(3) == (0, 0)
    assert worker.copies[3].error == "2 copies are already under way"
    gate.open()
    assert [await worker.copied(1), await worker.copied(2)] == [(6, 6), (6, 0)]
