"""What becomes of a passthrough when its cell is lost."""

import asyncio

import pytest

from baton.v1.worker_pb2 import UPDATE_KIND_FINISHED
from tests.support.fakes.scripted_server import Server
from tests.support.rigs.cells_rig import address, cells
from tests.support.rigs.gateway_rig import CHAT, HI, gateway
from tests.support.rigs.scripted_calls import ADD
from tests.support.rigs.server_rig import until

BODY = {"model": "echo", "messages": HI, "tools": [ADD], "stream": True}
STREAM = {"status": 200, "content_type": "text/event-stream"}


def say(server, place, text, *token_ids):
    reply = {"data": f"data: {text}\n\n".encode(), "token_ids": token_ids, **STREAM}
    server.say(relayed=[{"attempt": place.attempt, "reply": reply}])


@pytest.mark.parametrize(
    ("path", "abilities"), [(CHAT, {"passthrough": True}), ("/v1/embeddings", {"embeddings": True})]
)
async def test_one_with_no_output_starts_again_in_another_cell(path, abilities):
    async with cells() as (lost, other), gateway(map(address, (lost, other))) as caller:
        first = await Server.join(lost, **abilities)
        call = asyncio.create_task(caller.post(path, BODY | {"input": "a"}))
        sent = await first.order("place")
        heir = await Server.join(other, **abilities)
        await lost.stop()
        place = await heir.order("place")
        assert (place.passthrough, place.request_id) == (sent.passthrough, sent.request_id)
        say(heir, place, 1)
        heir.end(place.attempt, UPDATE_KIND_FINISHED)
        assert (await call).events == [1]


async def begun(caller, server, *token_ids):
    call = asyncio.ensure_future(caller.session.post(caller.url + CHAT, json=BODY))
    say(server, await server.order("place"), 1, *token_ids)
    content = (await call).content
    assert await content.readuntil(b"\n\n") == b"data: 1\n\n"
    return content


async def test_a_plain_one_with_output_fails_and_is_not_repeated():
    async with cells() as (lost, other), gateway(map(address, (lost, other))) as caller:
        content = await begun(caller, await Server.join(lost, passthrough=True))
        heir = await Server.join(other, passthrough=True)
        await lost.stop()
        assert b"answer_lost" in await content.read() and not heir.worker.places


async def test_a_resumable_one_goes_on_from_its_tokens_in_a_cell_that_renders(verdicts):
    async with cells(3) as rigs, gateway(map(address, rigs)) as caller:
        first = await Server.join(rigs[0], passthrough=True, renders=True)
        content = await begun(caller, first, 7, 8)
        await Server.join(rigs[1], passthrough=True)
        await rigs[0].stop()
        await until(lambda: verdicts)
        assert not any(verdicts)
        heir = await Server.join(rigs[2], passthrough=True, renders=True)
        place = await heir.order("place")
        assert place.token_ids == [7, 8]
        say(heir, place, 2, 9)
        heir.end(place.attempt, UPDATE_KIND_FINISHED)
        assert await content.read() == b"data: 2\n\n"
