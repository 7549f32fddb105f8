"""A stream that changes schedulers, which the test plays."""

import asyncio

import pytest
from grpc import StatusCode

from baton.client import AsyncClient, BatonError, Passthrough
from baton.v1 import scheduler_pb2 as pb
from tests.support.fakes.scripted_scheduler import ScriptedScheduler
from tests.support.rigs.server_rig import until

pytestmark = pytest.mark.timeout(30)


@pytest.fixture
async def pair():
    schedulers = [ScriptedScheduler(), ScriptedScheduler()]
    for each in schedulers:
        await each.start()
        each.client = AsyncClient(each.address)
    yield schedulers
    for each in schedulers:
        await each.client.close()
        await each.stop()


async def test_it_is_cancelled_at_one_and_resumed_at_the_other(pair):
    old, new = pair
    stream, bystander = old.client.generate("a", timeout_s=600), new.client.generate("b")
    first, other = await old.accept(), await new.accept()
    old.emit(first, [7], "x", began=[pb.Began(handle=first.handle, weights="v1")])
    await until(lambda: stream.received)
    stream.move_to(new.client)
    second = await new.accept()
    assert await old.cancels.get() == first.handle
    assert second.request.resume == pb.Resume(token_ids=[7], text_bytes=1, weights="v1")
    assert second.request.sampling == first.request.sampling
    assert second.timeout_ms < first.timeout_ms
    old.emit(first, [9], "late")
    new.emit(second, [8], "y"), new.end(second), new.end(other)
    assert ((await stream.result()).text, (await bystander.result()).text) == ("xy", "")


async def test_one_that_waits_to_be_sent_again_is_not_also_sent_to_its_old_scheduler(pair):
    old, new = pair
    moved, staying = old.client.generate("moved"), old.client.generate("staying")
    for start, wait_ms in [(await old.accept(), 1), (await old.accept(), 200)]:
        old.end(start, StatusCode.UNAVAILABLE, retry_after_ms=wait_ms)
    await until(lambda: moved.stranded)
    moved.move_to(new.client)
    assert (await new.accept()).request.request_id == moved.request_id
    while (start := await old.accept()).request.request_id != staying.request_id:
        assert await old.cancels.get() == start.handle  # it was due before it was moved
    assert not moved.stranded and old.starts.empty()


async def test_its_deadline_goes_with_it(pair):
    old, new = pair
    stream = old.client.generate("a", timeout_s=0.01)
    stream.move_to(new.client)
    start = await new.accept()
    with pytest.raises(BatonError, match="DEADLINE_EXCEEDED"):
        await stream.result()
    assert await new.cancels.get() == start.handle


async def test_a_reply_that_has_begun_cannot_be_moved(pair):
    old, new = pair
    stream = old.client.generate(passthrough=Passthrough("/v1/completions", b"{}"))
    old.reply(await old.accept(), b"half", status=200)
    await stream.read()
    with pytest.raises(ValueError, match="cannot be resumed"):
        stream.move_to(new.client)


async def test_closing_a_client_fails_its_calls_and_does_not_cancel_their_tasks():
    asked = asyncio.Event()

    class Silent(ScriptedScheduler):
        async def ListModels(self, request, context):
            asked.set()
            await asyncio.Event().wait()

    scheduler = Silent()
    await scheduler.start()
    async with AsyncClient(scheduler.address) as client:
        call = asyncio.create_task(client.list_models())
        await asked.wait()
    with pytest.raises(BatonError, match="UNAVAILABLE"):
        await call
    await scheduler.stop()
