"""What becomes of open requests when a cell is added, drained or lost."""

import asyncio
import logging

import pytest

from baton.config.settings import SettingError
from baton.gateway import CellSource
from baton.v1 import worker_pb2
from baton.v1.scheduler_pb2 import DrainWorkerRequest
from scheduler_svc.core import tuning
from tests.support.rigs.cells_rig import address, cells, complete, occupy, text_of, worker_with
from tests.support.rigs.gateway_rig import CHAT, HI, gateway
from tests.support.rigs.secured import ACME, KEYS, configured
from tests.support.rigs.server_rig import serving, until


async def begun(rig, worker, tokens=3):
    """Lets a request that only this cell can serve get some tokens, and no more."""
    await until(lambda: worker.places)
    worker.allow(tokens)
    await rig.state(lambda model: model.requests and model.requests[0].output_tokens == tokens)
    await rig.state()  # a round trip, by when the gateway has them too


@pytest.mark.parametrize(("stream", "tokens"), [(False, 10), (True, 1100)])  # past its credit
async def test_an_answer_goes_on_from_its_last_token_in_another_cell(stream, tokens):
    async with cells() as (lost, other), gateway(map(address, (lost, other))) as caller:
        worker = await lost.worker(steps=0)
        call = complete(caller, prompt="abcde", max_tokens=tokens, stream=stream)
        await begun(lost, worker)
        heir = await other.worker()
        await lost.stop()
        assert await text_of(call) == "abcde" * (tokens // 5)
        assert heir.tokens_sampled == tokens - 3


async def test_it_waits_for_a_cell_with_the_same_weights(verdicts):
    async with cells(3) as rigs, gateway(map(address, rigs)) as caller:
        worker = await rigs[0].worker(steps=0)
        call = complete(caller, max_tokens=8, stream=True)
        await begun(rigs[0], worker)
        await worker_with(rigs[1], weights="v2")
        await rigs[0].stop()
        await until(lambda: verdicts)
        assert not any(verdicts)
        heir = await rigs[2].worker()
        assert await text_of(call) == "ab" * 4 and heir.tokens_sampled == 5


async def test_it_leaves_a_cell_that_has_rolled_out_other_weights():
    async with cells() as (rolled, other), gateway(map(address, (rolled, other))) as caller:
        old = await rolled.worker("old", steps=0)
        call = complete(caller, max_tokens=8, stream=True)
        await begun(rolled, old)
        await worker_with(rolled, weights="v2")
        heir = await other.worker()
        old.call.cancel()
        assert await text_of(call) == "ab" * 4 and heir.tokens_sampled == 5
        await rolled.idle()


async def test_a_cell_that_refuses_to_take_it_over_does_not_end_it(verdicts, monkeypatch):
    monkeypatch.setattr(tuning, "JOIN_GRACE_S", 0)
    async with cells(3) as rigs, gateway(map(address, rigs)) as caller:
        worker = await rigs[0].worker(steps=0)
        call = complete(caller, max_tokens=100, stream=True)
        await begun(rigs[0], worker)
        await worker_with(rigs[1], context_tokens=32)
        await rigs[0].stop()
        await until(lambda: any(verdicts) and not verdicts[-1])
        await rigs[2].worker()
        assert await text_of(call) == "ab" * 50


async def test_with_no_other_cell_for_it_it_waits_for_its_own():
    async with cells() as (lost, other), gateway(map(address, (lost, other))) as caller:
        worker, _ = await lost.worker(steps=0), await other.worker(model="other")
        call = complete(caller, max_tokens=8, stream=True)
        await begun(lost, worker)
        await lost.stop()
        later = complete(caller)
        async with serving(port=lost.port) as back:
            await back.worker()
            assert (await text_of(call), await text_of(later)) == ("ab" * 4, "abab")


@pytest.mark.parametrize(("tokens", "content"), [(0, "newnew"), (3, "oldold")])
async def test_under_another_template_only_an_answer_that_has_begun_keeps_its_prompt(
    tokens, content
):
    old, new = (worker_pb2.Tokenizer(chat_template=word) for word in ("old", "new"))
    async with cells() as (lost, other), gateway(map(address, (lost, other))) as caller:
        worker = await worker_with(lost, tokenizer=old, steps=0)
        body = {"model": "echo", "messages": HI, "max_tokens": 6}
        call = asyncio.create_task(caller.post(CHAT, body))
        await begun(lost, worker, tokens)
        await worker_with(other, tokenizer=new)
        await lost.stop()
        assert (await call).json["choices"][0]["message"]["content"] == content


@pytest.mark.parametrize("end", ["drained", "dead"])
async def test_requests_that_wait_in_a_cell_with_no_workers_left_go_elsewhere(end):
    async with cells() as (empty, other), gateway(map(address, (empty, other))) as caller:
        worker = await empty.worker(steps=0, max_sequences=1)
        await occupy(empty, 1)
        call = complete(caller, n=2)
        await empty.state(lambda model: model.waiting == 2)
        await other.worker()
        if end == "drained":
            empty.stub.DrainWorker(DrainWorkerRequest(worker="w"))
        else:
            worker.call.cancel()
        assert [choice["text"] for choice in (await call).json["choices"]] == ["abab"] * 2
        await empty.state(lambda model: model.waiting + model.running == 1)
        assert await text_of(complete(caller)) == "abab"


async def test_an_exposed_gateway_moves_no_answer_to_a_cell_with_no_keys(tmp_path):
    (tmp_path / "other").mkdir()
    async with (
        configured(tmp_path, **KEYS) as lost,
        configured(tmp_path / "other", **KEYS) as other,
        serving() as keyless,
        gateway(map(address, (lost, other, keyless)), needs_keys=True) as caller,
    ):
        worker, idle = await lost.worker(steps=0), await keyless.worker(max_sequences=1000)
        call = complete(caller, {"Authorization": f"Bearer {ACME}"})
        await until(lambda: worker.places)
        await other.worker(max_sequences=1)
        worker.call.cancel()
        assert await text_of(call) == "abab" and not idle.places


async def test_a_removed_cell_finishes_its_answers_and_an_added_one_gets_the_new(tmp_path, caplog):
    def read():
        if not (text := file.read_text()):
            raise SettingError("no cell is left")
        return (text,)

    caplog.set_level(logging.INFO)
    file = tmp_path / "cells"
    async with cells() as (old, new):
        file.write_text(address(old))
        async with gateway([address(old)], source=CellSource(file, read)) as caller:
            leaving, joining = await old.worker(steps=0), await new.worker()
            call = complete(caller, max_tokens=8, stream=True)
            await begun(old, leaving)
            file.write_text("")
            await until(lambda: "keeping the old cells: no cell is left" in caplog.text)
            file.write_text(address(new))
            await until(lambda: "the cells are now" in caplog.text)
            assert await text_of(complete(caller)) == "abab" and "is drained" not in caplog.text
            leaving.allow()
            assert await text_of(call) == "ab" * 4
            assert (leaving.tokens_sampled, joining.tokens_sampled) == (8, 4)
            await until(lambda: f"cell {address(old)} is drained" in caplog.text)
