"""Pacing, on a clock that only the test and the worker's own sleeps move."""

import pytest

from baton.costs import StepShape
from baton.profile import load_profile
from baton.v1 import worker_pb2 as pb
from tests.support.worker_script import ScriptedScheduler, grant, place, whole
from worker_runtime.toy import paced


class LateClock:
    """Every sleep lasts 0.2 ms too long."""

    now_s = 0.0

    def perf_counter(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds + 0.0002


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(paced, "time", LateClock())
    return paced.time


async def test_steps_last_what_the_profile_says_and_late_timers_do_not_add_up(clock):
    async with ScriptedScheduler() as scheduler:
        worker = await scheduler.toy(profile="h100-llama3-8b")
        worker.order(*whole(1, [7] * 2000, 100))
        await worker.answer(1)
    shapes = [StepShape().with_chunk(0, 2000), *(StepShape(1, n) for n in range(2001, 2100))]
    total_ms = sum(map(load_profile("h100-llama3-8b").costs.step_ms, shapes))
    assert clock.now_s * 1000 == pytest.approx(total_ms + 0.2)


async def test_a_wait_for_orders_is_not_made_up_for(clock):
    async with ScriptedScheduler() as scheduler:
        worker = await scheduler.toy(toy_step_ms=3)
        worker.order(place(1, [7], 2))
        await worker.run_batch((1, 0, 1))
        worker.order(pb.Order(pause=1))
        await worker.next_update(1, "PAUSED")  # a turn of the loop with nothing to step
        worker.order(grant(1))
        await worker.answer(1)
    assert clock.now_s * 1000 == pytest.approx(2 * 3.2)
