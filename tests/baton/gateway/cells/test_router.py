"""Which cell a new request goes to."""

import asyncio

import pytest

from baton.errors import StartupError
from baton.gateway import app
from baton.gateway.cells import pool
from baton.v1.worker_pb2 import Tokenizer
from scheduler_svc.server.rpc.scheduler_service import SchedulerService
from tests.support.fakes.scripted_scheduler import ScriptedScheduler
from tests.support.rigs.cells_rig import address, cells, complete, occupy, text_of, worker_with
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, configured
from tests.support.rigs.server_rig import serving, until


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def listed(caller, **options):
    return [card["id"] for card in (await caller.get("/v1/models", **options)).json["data"]]


@pytest.fixture
def load_calls(monkeypatch):
    calls, get_load = [], SchedulerService.GetLoad

    async def counted(self, request, context):
        calls.append(request)
        return await get_load(self, request, context)

    monkeypatch.setattr(SchedulerService, "GetLoad", counted)
    return calls


async def test_a_model_may_live_in_only_some_cells():
    async with cells(3) as rigs, gateway(map(address, rigs)) as caller:
        assert (await caller.get("/readyz")).status == 503
        one = await rigs[1].worker(model="one")
        assert (await caller.get("/readyz")).status == 200
        two = await rigs[2].worker(model="two")
        assert await listed(caller) == ["one", "two"]
        for model in ("one", "two", "two", "one", "two"):
            assert await text_of(complete(caller, model=model)) == "abab"
        assert (len(one.places), len(two.places)) == (2, 3)
        assert (await complete(caller, model="three")).error["code"] == "model_not_found"
        assert "one of 'one', 'two'" in (await complete(caller, model=None)).error["message"]


async def test_a_model_that_may_be_in_a_cell_that_is_down_is_not_said_to_be_unknown():
    async with cells() as (up, down):
        await up.worker()
        await down.stop()
        async with gateway(map(address, (up, down))) as caller:
            assert await listed(caller) == ["echo"]
            assert await text_of(complete(caller, model=None)) == "abab"
            assert (await complete(caller, model="other")).status == 503


class Frozen(ScriptedScheduler):
    """It takes calls, and answers none."""

    async def ListModels(self, request, context):
        await asyncio.Event().wait()

    async def GetLoad(self, request, context):
        self.calls += 1
        await asyncio.Event().wait()


async def test_a_cell_that_does_not_answer_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(pool, "QUICK_S", 0.02)
    monkeypatch.setattr(pool, "_LISTING_S", 0.02)
    # So that a request which waited for it to be given up on would never end.
    monkeypatch.setattr("baton.gateway.catalog._TIMEOUT_S", 3600)
    for module in ("pool", "loads", "liveness"):
        monkeypatch.setattr(f"baton.gateway.cells.{module}.SILENCE_S", 3600)
    frozen = Frozen()
    await frozen.start()
    async with serving() as rig, gateway([frozen.address, address(rig)]) as caller:
        await rig.worker()
        for key in "abcd":
            assert await text_of(complete(caller, bearer(key))) == "abab"
        assert await listed(caller) == ["echo"] and (await caller.get("/readyz")).status == 200
        assert await until(lambda: frozen.calls) == 1 and frozen.starts.empty()
    await frozen.stop()


async def test_one_cell_is_never_asked_for_its_load(load_calls):
    async with serving() as rig, gateway([address(rig)]) as caller:
        await rig.worker()
        assert await text_of(complete(caller)) == "abab"
    assert not load_calls


async def test_a_burst_fills_each_cell_to_its_room_on_one_reading(monkeypatch, load_calls):
    monkeypatch.setattr(pool, "FRESH_S", 60)
    monkeypatch.setattr("baton.gateway.cells.loads._USABLE_S", 60)
    monkeypatch.setattr("baton.gateway.cells.failover._WATCH_S", 60)
    async with cells() as rigs, gateway(map(address, rigs)) as caller:
        small = await rigs[0].worker(steps=0, max_sequences=3)
        large = await rigs[1].worker(steps=0, max_sequences=9)
        calls = [complete(caller) for _ in range(12)]

        async def live():
            counts = [(state := await rig.state()).running + state.waiting for rig in rigs]
            return sum(counts) == 12 and counts

        assert await until(live) == [3, 9] and len(load_calls) == 2
        small.allow(), large.allow()
        await asyncio.gather(*map(text_of, calls))


async def test_a_full_queue_is_the_last_word_only_if_every_queue_is_full():
    async with (
        serving(max_waiting_requests=1) as short,
        serving(max_waiting_requests=5) as long,
        gateway(map(address, (short, long))) as caller,
    ):
        for rig, waiting in ((short, 1), (long, 4)):
            worker = await rig.worker(steps=0, max_sequences=1)
            await occupy(rig, 1)
            await rig.state(lambda model: model.running)
            await occupy(rig, waiting)
        # The short queue looks the better, and is full.
        call = complete(caller, request_id="spilt", priority=0)
        await long.reach("spilt", "queued")
        refused = await complete(caller, stream=True)
        assert (refused.status, "Retry-After" in refused.headers) == (429, True)
        call.cancel()
        assert not worker.tokens_sampled


async def test_each_cell_gets_the_tokens_of_its_own_template():
    async with cells() as rigs, gateway(map(address, rigs)) as caller:
        for rig, word in zip(rigs, ("old", "new"), strict=True):
            rig.only = await worker_with(rig, tokenizer=Tokenizer(chat_template=word))
        replies = []
        while len(set(replies)) < 2:
            got = await caller.post(CHAT, {"model": "echo", "messages": HI, "max_tokens": 3})
            replies.append(got.json["choices"][0]["message"]["content"])
        assert [len(rig.only.places) for rig in rigs] == [*map(replies.count, ("old", "new"))]


@pytest.fixture
async def keyed(tmp_path):
    """Both cells know acme's key, and only the second knows globex's."""
    (tmp_path / "second").mkdir()
    async with (
        configured(tmp_path, **KEYS | {"api_keys": KEYS["api_keys"][:1]}) as first,
        configured(tmp_path / "second", **KEYS) as second,
    ):
        yield first, second


async def test_a_key_is_served_by_the_cells_that_know_it(keyed):
    first, second = keyed
    async with gateway(map(address, keyed)) as caller:
        await first.worker(max_sequences=1000), await first.worker("own", model="private")
        worker = await second.worker(max_sequences=1)
        await text_of(complete(caller, bearer(ACME)))  # so the first is known to have more room
        before = len(worker.places)
        for _ in range(4):
            assert await text_of(complete(caller, bearer(GLOBEX))) == "abab"
        assert len(worker.places) == before + 4
        assert await listed(caller, headers=bearer(GLOBEX)) == ["echo"]
        assert await listed(caller, headers=bearer(ACME)) == ["echo", "private"]
        assert (await complete(caller, bearer(GLOBEX), model="private")).status == 404
        assert (await complete(caller, bearer(GLOBEX), priority=0)).status == 403
        assert (await caller.post(TEXT, b"never read", bearer("sk-wrong"))).status == 401


async def test_a_cell_with_no_keys_opens_no_exposed_gateway(keyed):
    async with (
        serving() as keyless,
        gateway(map(address, (keyless, keyed[1])), needs_keys=True) as caller,
    ):
        idle = await keyless.worker(max_sequences=1000)
        await keyless.worker("own", model="unguarded"), await keyed[1].worker(max_sequences=1)
        for headers in ({}, bearer("any")):
            assert (await complete(caller, headers)).status == 401
            assert (await caller.get("/v1/models", headers=headers)).status == 401
        assert await text_of(complete(caller, bearer(ACME))) == "abab"
        assert (await complete(caller, bearer(ACME), model="unguarded")).status == 404
        assert await listed(caller, headers=bearer(ACME)) == ["echo"] and not idle.places


async def test_it_listens_beyond_loopback_only_if_some_cell_has_keys(keyed, monkeypatch):
    def stop(*_, **__):
        raise StartupError("past the guard")

    monkeypatch.setattr(app, "is_loopback", lambda _: False)
    monkeypatch.setattr(app, "serve_http", stop)
    async with cells() as keyless:
        for rigs, words in ((keyless, "has none, .* has none"), ((keyless[0], keyed[0]), "past")):
            with pytest.raises(StartupError, match=words):
                async with gateway(map(address, rigs)):
                    pass
