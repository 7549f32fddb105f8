"""An engine's pull writes only while its attempt lives, even if it ignores being cancelled."""

import asyncio
import contextlib

from baton.v1 import worker_pb2 as pb
from baton.worker import Engine, SequenceError, serve
from tests.support.fakes.worker_script import ScriptedScheduler, copy, drop, place, pull, share


class Stubborn(Engine):
    def __init__(self, writes):
        self.writes = writes
        self.fetching, self.arrived, self.committed = (asyncio.Event() for _ in range(3))

    def describe(self):
        return pb.Hello(model=pb.ModelInfo(context_tokens=20, vocab_size=10))

    def step(self, work):
        return [0 for item in work if item.samples]

    async def pull(self, sequence, order, commit):
        self.fetching.set()
        with contextlib.suppress(asyncio.CancelledError):
            await self.arrived.wait()
        landed = asyncio.gather(*map(commit, self.writes))
        landed.add_done_callback(lambda _: self.committed.set())
        return order.end


async def start_pull(scheduler, engine):
    scheduler.run(serve(lambda: engine, scheduler.address, name="w"))
    worker = await scheduler.joined("w")
    worker.order(place(1, [1, 2, 3]), pull(1, "unused", 9, 2))
    await engine.fetching.wait()
    return worker


async def test_nothing_is_written_after_a_release():
    written = []
    engine = Stubborn([lambda: written.append("late")])
    async with ScriptedScheduler() as scheduler:
        worker = await start_pull(scheduler, engine)
        worker.order(pb.Order(release=1))
        await worker.next_update(1, "RELEASED")
        await engine.committed.wait()
        await worker.settle()
        assert written == worker.updates[1] == []


async def test_a_copy_that_finds_its_sequence_gone_is_no_error(caplog):
    class Late(Stubborn):
        async def pull(self, sequence, order, commit):
            await super().pull(sequence, order, commit)
            raise KeyError(sequence.attempt)

    engine = Late([])
    async with ScriptedScheduler() as scheduler:
        worker = await start_pull(scheduler, engine)
        worker.order(pb.Order(release=1))
        await engine.committed.wait()
        assert "KeyError" not in caplog.text


async def test_a_write_that_fails_ends_the_pull_and_leaves_no_gap():
    def fail():
        raise SequenceError("no room")

    written = []
    engine = Stubborn([lambda: written.append("first"), fail, lambda: written.append("third")])
    async with ScriptedScheduler() as scheduler:
        worker = await start_pull(scheduler, engine)
        engine.arrived.set()
        assert (await worker.next_update(1, "PULL_FAILED")).error == "no room"
        await engine.committed.wait()
        await worker.settle()
        assert (written, worker.updates[1]) == (["first"], [])


async def test_an_engine_with_no_tiers_refuses_a_copy_and_goes_on():
    async with ScriptedScheduler() as scheduler:
        scheduler.run(serve(lambda: Stubborn([]), scheduler.address, name="w"))
        worker = await scheduler.joined("w")
        worker.order(share(1, [7]), drop([7]), copy(2, [7], pb.TIER_HOST), place(1, [1, 2, 3]))
        assert await worker.run_batch((1, 0, 3)) == ([3], [3])
        assert worker.copies[2].error == "this worker cannot copy cached blocks"
