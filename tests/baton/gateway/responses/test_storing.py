"""Stored responses, from the openai package to a worker whose answer is its prompt."""

import asyncio
from unittest.mock import patch

import openai
import pytest

from baton.client import AsyncClient
from baton.gateway.storage import responses as store
from baton.gateway.storage import sweeper
from baton.gateway.storage.errors import DatabaseUnavailable
from baton.gateway.storage.tables.responses import responses
from tests.support.responses import checked_events
from tests.support.rigs.secured import ACME
from tests.support.rigs.server_rig import until

AS_ACME = {"Authorization": f"Bearer {ACME}"}


@pytest.fixture
async def worker(stored):
    return await stored.scheduler.worker()


def create(sdk, text="hi", **options):
    return sdk.responses.create(model="echo", input=text, **{"max_output_tokens": 7} | options)


async def streamed(caller, **body):
    body = {"input": "hi", "max_output_tokens": 7, "stream": True} | body
    return checked_events((await caller.post("/v1/responses", body, AS_ACME)).data.decode())


def last_prompt(worker):
    return bytes(worker.places[-1].token_ids).decode()


async def is_gone(sdk, response):
    try:
        await sdk.responses.retrieve(response.id)
    except openai.NotFoundError:
        return True
    return False


async def test_a_response_can_be_read_at_any_gateway_as_soon_as_it_is_complete(stored, worker):
    one, other = await stored.gateway(), await stored.gateway()
    whole = await create(one.acme, metadata={"a": "\0"})
    for response in (whole, (await streamed(one))[-1].response):
        sent = response.to_dict()
        sent.pop("trace_id", None)
        assert sent["store"] and response.output_text == "user:hi"
        assert (await other.acme.responses.retrieve(response.id)).to_dict() == sent
    await other.acme.responses.delete(whole.id)
    assert await is_gone(one.acme, whole)
    unstored = await create(one.acme, store=False)
    assert not unstored.store and await is_gone(one.acme, unstored)
    await one.acme.chat.completions.create(
        model="echo", messages=[{"role": "user", "content": "hi"}], max_tokens=1, store=True
    )
    assert await stored.count(responses) == 1


async def test_a_chain_has_its_earlier_turns_but_not_their_instructions(stored, worker):
    sdk = (await stored.gateway()).acme
    first = await create(sdk, "a", instructions="Old.", max_output_tokens=3)
    second = await create(sdk, "b", previous_response_id=first.id, max_output_tokens=4)
    await sdk.responses.delete(first.id)
    turn = {"previous_response_id": second.id, "instructions": "New."}
    third = await create(sdk, "c", store=False, **turn)
    assert last_prompt(worker) == "system:New.;user:a;assistant:sys;user:b;assistant:user;user:c;"
    assert third.previous_response_id == second.id
    counted = await sdk.responses.input_tokens.count(model="echo", input="c", **turn)
    assert counted.input_tokens == third.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="there is no response"):
        await create(sdk, previous_response_id=first.id)


async def test_a_chain_is_one_session(stored, worker):
    sdk = (await stored.gateway()).acme
    first = await create(sdk)
    second = await create(sdk, previous_response_id=first.id)
    named = await create(sdk, extra_body={"session_id": "mine"})
    for previous, session_id in ((first, first.id), (second, first.id), (named, "mine")):
        spy = {"autospec": True, "side_effect": AsyncClient.generate}
        with patch.object(AsyncClient, "generate", **spy) as generate:
            await create(sdk, previous_response_id=previous.id)
        assert generate.call_args.kwargs["session_id"] == session_id


async def test_input_items_are_paged_and_each_has_its_own_id(stored, worker):
    sdk = (await stored.gateway()).acme
    first = await create(sdk, [{"id": "same", "role": "user", "content": text} for text in "ab"])
    second = await create(sdk, "c\n", previous_response_id=first.id)
    for order, step in (("asc", 1), ("desc", -1)):
        items = sdk.responses.input_items.list(second.id, limit=1, order=order)
        texts = [item.content[0].text async for item in items]
        assert texts == ["a", "b", first.output_text, "c\n"][::step]
    with pytest.raises(openai.BadRequestError, match="after"):
        await sdk.responses.input_items.list(second.id, after="msg_unknown")


async def test_tenants_do_not_see_or_replace_each_others_responses(stored, worker):
    caller, same = await stored.gateway(), {"extra_body": {"request_id": "mine"}}
    await create(caller.acme, "old", **same)
    secret, theirs = await create(caller.acme, "AA", **same), caller.globex.responses
    for call in (theirs.retrieve, theirs.delete, theirs.input_items.list):
        with pytest.raises(openai.NotFoundError):
            await call(secret.id)
    with pytest.raises(openai.BadRequestError, match="there is no response"):
        await create(caller.globex, previous_response_id="mine", extra_body={"tenant": "acme"})
    await create(caller.globex, "GG", **same)
    assert (await caller.acme.responses.retrieve("mine")).output_text == "user:AA"
    token = (await stored.scheduler.client(ACME).issue_batch_token("batch_1", 10)).token
    with pytest.raises(openai.AuthenticationError):
        count = caller.sdk.with_options(api_key=token).responses.input_tokens.count
        await count(input="x", previous_response_id="mine")


async def test_the_oldest_make_room_and_the_rest_expire(stored, worker, monkeypatch):
    monkeypatch.setattr(sweeper, "SWEEP_S", 0.02)
    caller = await stored.gateway(max_responses=2)
    other = await create(caller.globex)
    made = [await create(caller.acme) for _ in range(4)]
    await create((await stored.gateway(response_retention_days=1e-6)).globex)

    async def three_are_left():
        return await stored.count(responses) == 3

    await until(three_are_left)
    assert [await is_gone(caller.acme, each) for each in made] == [True, True, False, False]
    assert not await is_gone(caller.globex, other)


async def test_many_that_end_together_are_all_stored(stored, worker):
    sdk = (await stored.gateway()).acme
    await asyncio.gather(*(create(sdk, store=True) for _ in range(20)))
    assert await stored.count(responses) == 20


@pytest.mark.slow
async def test_a_long_chain_is_read_off_the_loop_and_has_a_limit(stored, worker):
    sdk = (await stored.gateway(max_body_mib=1)).acme
    first = await create(sdk, "," * 600_000)
    second = await create(sdk, "b", previous_response_id=first.id)
    assert second.usage.input_tokens > 600_000 and second.store
    with pytest.raises(openai.APIStatusError, match="with its earlier turns, is over"):
        await create(sdk, "," * 600_000, previous_response_id=second.id)


@pytest.mark.parametrize(("url", "why"), [("none", "--database"), ("sqlite:///{}/x.db", "written")])
async def test_with_no_database_only_what_needs_one_is_refused(stored, worker, url, why):
    caller = await stored.gateway(database=url.format(stored.scheduler.path))  # a file, no folder
    events = await streamed(caller)
    assert not events[0].response.store and not events[-1].response.store
    assert (await create(caller.acme)).store is False
    sent = len(worker.places)
    for needing in (
        create(caller.acme, store=True),
        create(caller.acme, previous_response_id="resp_1"),
        caller.acme.responses.retrieve("resp_1"),
        caller.acme.files.list(),
    ):
        with pytest.raises(openai.InternalServerError, match=why) as refusal:
            await needing
        assert (refusal.value.status_code, refusal.value.code) == (503, "database_unavailable")
    assert len(worker.places) == sent


async def test_a_response_that_could_not_be_stored_does_not_say_it_was(stored, worker, monkeypatch):
    async def fail(*_):
        raise DatabaseUnavailable("the disk is full")

    caller = await stored.gateway()
    monkeypatch.setattr(store.ResponseStore, "save", fail)
    ending = (await streamed(caller))[-1]
    assert (ending.type, ending.response.store) == ("response.incomplete", False)
    kinds = [event.type for event in await streamed(caller, store=True)]
    assert kinds[-1] == "response.failed" and "response.incomplete" not in kinds
    with pytest.raises(openai.InternalServerError, match="the disk is full"):
        await create(caller.acme, store=True)
