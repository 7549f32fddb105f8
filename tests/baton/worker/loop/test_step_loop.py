"""What the SDK promises when the next step is launched before the last has ended."""

import asyncio
import queue
import threading

import pytest

from baton.v1 import worker_pb2 as pb
from baton.worker import Engine, Output, serve
from tests.support.fakes.worker_script import ScriptedScheduler, batch, grant, place, pull, whole
from tests.support.rigs.server_rig import until

POISON = 666


class Device(Engine):
    """Answers 1, 2, 3 with 4, 5, 6. A launched step ends only when the test lets it."""

    overlaps = True

    def __init__(self):
        self.launched = []  # for each step, the (attempt, start) of each item
        self.events = []
        self.fates = queue.SimpleQueue()
        self.free_running = False
        self.refuse_launch_of = None
        self.may_swap = asyncio.Event()
        self.committed = threading.Event()
        self._last = []

    def describe(self):
        return pb.Hello(model=pb.ModelInfo(context_tokens=100, vocab_size=1000))

    def step(self, work):
        self._last = [
            1
            + (item.sequence.token_ids[-1] if item.fed_from is None else self._last[item.fed_from])
            for item in work
            if item.samples
        ]
        if POISON in self._last:
            raise ValueError
        return self._last

    def launch(self, work):
        self.launched.append([(item.sequence.attempt, item.start) for item in work])
        if len(self.launched) == self.refuse_launch_of:
            raise MemoryError
        token_ids = self.step(work)

        def wait():
            has_fate = not (self.free_running and self.fates.empty())
            if has_fate and (error := self.fates.get()):
                raise error
            self.events.append("step")
            return Output(token_ids)

        return wait

    def end_step(self, error=None):
        self.fates.put(error)

    def run_free(self):
        self.free_running = True
        self.end_step()

    async def pull(self, sequence, order, commit):
        commit(lambda: self.events.append("write"))
        self.committed.set()
        return order.end

    async def swap_out(self, sequence, commit):
        self.events.append("swap")
        await self.may_swap.wait()
        return sequence.computed


@pytest.fixture
def device():
    return Device()


@pytest.fixture
async def scheduler(device):
    async with ScriptedScheduler() as scripted:
        scripted.run(serve(lambda: device, scripted.address, name="w"))
        yield scripted
        device.run_free()


@pytest.fixture
async def worker(scheduler):
    return await scheduler.joined("w")


async def two_under_way(worker, device, *prompts, max_tokens=50, **sampling):
    """Each prompt has its first token, and the two steps after that are launched."""
    attempts = range(1, len(prompts) + 1)
    placed = [place(i, [p], max_tokens, **sampling) for i, p in enumerate(prompts, 1)]
    worker.order(*placed, *map(grant, attempts), batch(*((i, 0, 1) for i in attempts)))
    device.end_step()
    await until(lambda: len(device.launched) == 3)
    await worker.until(lambda: worker.reports)


async def obeyed(worker):
    """Returns when the orders so far have been taken, which needs no step to end."""
    worker.order(place(99, []))
    await worker.next_update(99, "FAILED")


async def test_two_steps_are_under_way_and_never_three(worker, device):
    await two_under_way(worker, device, 10, 20)
    await obeyed(worker)
    assert device.launched[1:] == [[(1, 1), (2, 1)], [(1, 2), (2, 2)]]
    device.run_free()
    assert await worker.answer(1) == list(range(11, 61))
    assert await worker.answer(2) == list(range(21, 71))
    assert len(device.launched) == 50  # none past the last token


async def test_no_step_is_launched_past_a_grant(worker, device):
    worker.order(place(1, [10]), batch((1, 0, 1)), grant(1, 3))
    device.run_free()
    await worker.until(lambda: len(worker.tokens[1]) == 3)
    await worker.settle()
    assert device.launched == [[(1, 0)], [(1, 1)], [(1, 2)]]


async def test_a_stop_token_is_the_last_although_another_step_was_launched(worker, device):
    await two_under_way(worker, device, 10, 20, max_tokens=5, stop_token_ids=[12])
    device.end_step()
    assert await worker.answer(1) == [11, 12]
    device.run_free()
    assert await worker.answer(2) == [21, 22, 23, 24, 25]
    assert worker.tokens[1] == [11, 12]
    assert [report.step.decodes for report in worker.reports] == [0, 2, 1, 1, 1]


async def test_no_copy_lands_while_a_step_may_write_the_blocks_of_a_finished_answer(worker, device):
    await two_under_way(worker, device, 10, stop_token_ids=[12])
    device.end_step()
    await worker.answer(1)
    worker.order(place(2, [1, 2]), pull(2, "unused", 9, 1))
    await asyncio.to_thread(device.committed.wait)
    await obeyed(worker)
    device.end_step()
    await worker.next_update(2, "PULLED")
    assert device.events == ["step", "step", "step", "write"]


async def test_otherwise_a_copy_lands_in_the_middle_of_a_step(worker, device):
    await two_under_way(worker, device, 10)
    worker.order(place(2, [1, 2]), pull(2, "unused", 9, 1))
    await worker.next_update(2, "PULLED")
    assert device.events == ["step", "write"]


@pytest.mark.parametrize(
    ("order", "kind"), [("pause", "PAUSED"), ("release", "RELEASED"), ("swap_out", "SWAPPED_OUT")]
)
async def test_an_order_is_confirmed_after_the_steps_already_launched(worker, device, order, kind):
    device.may_swap.set()
    await two_under_way(worker, device, 10, 20)
    worker.order(pb.Order(**{order: 1}))
    await obeyed(worker)
    device.end_step()
    await until(lambda: len(device.launched) == 4)
    await obeyed(worker)
    assert (device.launched[3], worker.updates[1]) == ([(2, 3)], [])
    assert "swap" not in device.events
    device.end_step()
    await worker.next_update(1, kind)
    assert worker.tokens[1] == [11, 12, 13]


async def test_a_grant_that_follows_a_pause_is_used_only_after_the_pause(worker, device):
    await two_under_way(worker, device, 10, max_tokens=6)
    worker.order(pb.Order(pause=1), grant(1))
    await obeyed(worker)
    device.run_free()
    await worker.next_update(1, "PAUSED")
    assert await worker.answer(1) == [11, 12, 13, 14, 15, 16]
    paused = next(r for r in worker.reports if r.updates and r.updates[0].attempt == 1)
    assert paused.token_ids == [13]


async def test_others_decode_while_a_swap_is_under_way(worker, device):
    await two_under_way(worker, device, 10, 20)
    worker.order(pb.Order(swap_out=1))
    await obeyed(worker)
    device.run_free()
    await worker.answer(2)
    assert worker.updates[1] == []
    device.may_swap.set()
    assert (await worker.next_update(1, "SWAPPED_OUT")).copied_tokens == 3


async def test_a_sequence_with_penalties_is_never_fed_a_token_that_is_not_known(worker, device):
    worker.order(*whole(1, [10], presence_penalty=1))
    device.end_step()
    await until(lambda: len(device.launched) == 2)
    await obeyed(worker)
    await obeyed(worker)
    assert len(device.launched) == 2


async def test_a_step_that_fails_is_run_again_and_so_is_the_one_after(worker, device):
    await two_under_way(worker, device, 10, 20, max_tokens=6)
    device.end_step(RuntimeError())
    device.run_free()
    assert await worker.answer(1) == [11, 12, 13, 14, 15, 16]
    assert await worker.answer(2) == [21, 22, 23, 24, 25, 26]
    assert device.launched[3] == device.launched[2]
    assert [report.HasField("step") for report in worker.reports[:3]] == [True, False, True]


async def test_a_launch_that_fails_loses_no_token_and_no_batch(worker, device):
    device.refuse_launch_of = 2
    worker.order(place(1, [1, 2, 3], 3), grant(1), *(batch((1, i, i + 1)) for i in range(3)))
    await until(lambda: len(device.launched) == 2)
    device.run_free()
    assert await worker.answer(1) == [4, 5, 6]
    assert [list(done.computed) for done in worker.batches] == [[1], [2], [3]]


async def test_only_the_sequence_at_fault_fails(worker, device):
    await two_under_way(worker, device, 10, POISON - 3, max_tokens=5)
    device.run_free()
    assert (await worker.next_update(2, "FAILED")).error == "the engine raised ValueError"
    assert worker.tokens[2] == [POISON - 2, POISON - 1]
    assert await worker.answer(1) == [11, 12, 13, 14, 15]


async def test_a_new_epoch_waits_for_both_steps_and_reports_neither(scheduler, worker, device):
    await two_under_way(worker, device, 10)
    worker.cut()
    joining = asyncio.create_task(scheduler.joined("w"))
    done, _ = await asyncio.wait([joining], timeout=0.3)
    assert not done
    device.run_free()
    again = await joining
    await again.settle()
    assert again.reports == [pb.Report(batch=pb.BatchDone())]
