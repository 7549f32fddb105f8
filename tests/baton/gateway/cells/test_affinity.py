"""A conversation stays in its cell."""

import asyncio
from collections import Counter
from typing import NamedTuple

import pytest

from baton.gateway.cells import pool
from baton.gateway.cells.affinity import Affinities, Affinity, pick, ranked
from baton.gateway.cells.choice import forecast
from baton.gateway.http.sessions import Session
from baton.v1.scheduler_pb2 import GetLoadResponse
from baton.v1.worker_pb2 import Tokenizer
from scheduler_svc.server.rpc.scheduler_service import SchedulerService
from tests.support.rigs.cells_rig import address, cells, complete, occupy, text_of
from tests.support.rigs.gateway_rig import gateway


class Cell(NamedTuple):
    address: str


A, B, C = map(Cell, "abc")
KEYS = [f"session-{number}" for number in range(2000)]
NAMED, RECOGNISED, FIRST = (Affinity("k", *kind) for kind in ((0, 0), (1, 0), (1, 1)))


def homes(slots):
    return [ranked(key, slots)[0] for key in KEYS]


def test_cells_get_conversations_in_proportion_to_their_slots():
    shares = Counter(homes({A: 100, B: 300}))
    assert shares[A] == pytest.approx(500, abs=60)


def test_a_new_cell_takes_its_share_and_moves_no_other_conversation():
    moves = Counter(
        new
        for old, new in zip(homes({A: 8, B: 8}), homes({C: 8, B: 8, A: 8}), strict=True)
        if old != new
    )
    assert moves.keys() == {C} and moves[C] == pytest.approx(667, abs=70)


def test_the_order_of_a_cells_standbys_makes_no_difference():
    one, other = ([each == B for each in homes({Cell(pair): 8, B: 8})] for pair in ("x,y", "y, x"))
    assert one == other


def cell(prompt_tokens, **load):
    usual = {"free_slots": 64, "slots": 64, "room_tokens": 10**6, "backlog_ms_per_token": 0.02}
    return forecast(GetLoadResponse(ready=True, **usual | load), 0, 0, prompt_tokens)


@pytest.mark.parametrize(
    ("affinity", "prompt_tokens", "load", "stays"),
    [
        (NAMED, 100, {"backlog_ms": 200, "free_slots": 1}, True),
        (NAMED, 100, {"free_slots": 0}, False),
        (NAMED, 80_000, {"free_slots": 0, "backlog_ms": 1000}, True),
        (NAMED, 80_000, {"free_slots": 0, "waiting_ahead": 64}, False),
        (RECOGNISED, 100, {"backlog_ms": 200, "free_slots": 56}, True),
        (RECOGNISED, 100, {"free_slots": 1, "preemptible_slots": 63}, True),
        (RECOGNISED, 100, {"free_slots": 32}, False),
        (FIRST, 100, {"backlog_ms": 40}, True),
        (FIRST, 100, {"backlog_ms": 200}, False),
        (FIRST, 80_000, {"backlog_ms": 200}, True),
    ],
)
def test_it_leaves_for_its_second_cell_only_if_that_is_worth_it(
    affinity, prompt_tokens, load, stays
):
    own, second, third = ranked("k", {A: 64, B: 64, C: 64})
    idle = cell(prompt_tokens)
    chosen = pick({third: idle, second: idle, own: cell(prompt_tokens, **load)}, affinity)
    assert chosen == (own if stays else second)


def test_a_short_opening_that_comes_again_may_go_anywhere_and_tenants_share_no_key():
    affinities, first = Affinities(), Session(cell_key="k", is_first_turn=True)
    acme = affinities.of("acme", first, 10)
    assert acme and affinities.of("acme", first, 10) is None
    assert affinities.of("acme", first, 1000) == acme
    assert affinities.of("acme", first._replace(is_first_turn=False), 10).key == acme.key
    assert affinities.of("globex", first, 10).key != acme.key


async def served_by(workers, caller, session_id):
    before = [len(worker.places) for worker in workers]
    await text_of(complete(caller, session_id=session_id))
    return [len(w.places) - count for w, count in zip(workers, before, strict=True)].index(1)


async def test_a_session_waits_for_its_cell_to_tell_its_load(monkeypatch):
    monkeypatch.setattr(pool, "QUICK_S", 0)
    monkeypatch.setattr(pool, "_OWN_CELL_S", 60)
    get_load, seen = SchedulerService.GetLoad, []

    async def slow_in_one_cell(self, request, context):
        seen.append(self)
        await asyncio.sleep(0.05 if self is seen[0] else 0)
        return await get_load(self, request, context)

    monkeypatch.setattr(SchedulerService, "GetLoad", slow_in_one_cell)
    async with cells() as rigs:
        workers = [await rig.worker() for rig in rigs]
        order = [Cell(address(rig)) for rig in rigs]
        owners = {order.index(ranked(f"\n{key}", dict.fromkeys(order, 1))[0]): key for key in KEYS}
        for at, key in owners.items():
            async with gateway(map(address, rigs)) as caller:
                assert await served_by(workers, caller, key) == at


async def test_a_session_leaves_a_cell_that_is_full_or_lost():
    async with cells(3) as rigs, gateway(map(address, rigs)) as caller:
        order = ranked("\ns", {Cell(address(rig)): 1 for rig in rigs})
        rigs.sort(key=lambda rig: order.index(Cell(address(rig))))
        workers = [
            await rig.worker(steps=steps, max_sequences=4)
            for rig, steps in zip(rigs, (0, 1000, 1000), strict=True)
        ]
        await occupy(rigs[0], 8)
        assert await served_by(workers[1:], caller, "s") == 0
        await rigs[1].stop()
        assert await served_by(workers[1:], caller, "s") == 1


async def test_quick_long_turns_on_one_reading_do_not_drive_a_session_from_its_cell(monkeypatch):
    monkeypatch.setattr(pool, "FRESH_S", 60)
    monkeypatch.setattr("baton.gateway.cells.loads._USABLE_S", 60)
    monkeypatch.setattr("baton.gateway.cells.failover._WATCH_S", 60)

    async def slow_to_prefill(self, request, context):
        load = {"free_slots": 6, "slots": 6, "room_tokens": 10**6, "backlog_ms_per_token": 10}
        return GetLoadResponse(ready=True, **load)

    monkeypatch.setattr(SchedulerService, "GetLoad", slow_to_prefill)
    async with cells() as rigs, gateway(map(address, rigs)) as caller:
        workers = [await rig.worker() for rig in rigs]
        for _ in range(3):
            turns = [complete(caller, session_id="s", prompt="ab" * 400) for _ in range(5)]
            await asyncio.gather(*map(text_of, turns))
        assert sorted(len(worker.places) for worker in workers) == [0, 15]


async def test_a_chain_of_stored_responses_stays_where_its_first_turn_went():
    async with cells() as rigs, gateway(map(address, rigs)) as caller:
        workers = [await rig.worker(tokenizer=Tokenizer(chat_template="hi")) for rig in rigs]
        for chain in range(8):
            last = None
            for turn in range(3):
                body = {"input": f"{chain} {turn}", "max_output_tokens": 16}
                got = await caller.post("/v1/responses", body | {"previous_response_id": last})
                last = got.json["id"]
            assert [len(worker.places) % 3 for worker in workers] == [0, 0]
