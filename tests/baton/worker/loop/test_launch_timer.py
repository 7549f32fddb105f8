import pytest

from baton.v1 import worker_pb2 as pb
from baton.worker import Sequence, Work
from baton.worker.loop.launch_timer import LaunchTimer
from baton.worker.loop.step import Step
from tests.support.fakes.worker_script import place


def chunk_step(*, samples=False, took_s=0.0):
    work = Work(Sequence(place(1, [1, 2]).place, 10), 0, 1 + samples, samples)
    step = Step([], {1: work}, [])
    step.ended_s = took_s
    return step


def test_the_next_step_stays_open_to_orders_until_just_before_this_one_ends():
    timer = LaunchTimer(pb.StepCosts(memory_ms=50))
    assert timer.wait_s(chunk_step(), True, 0.010) == pytest.approx(0.038)
    assert timer.wait_s(chunk_step(), True, 0.049) == 0


def test_it_learns_from_quick_steps_and_slow_launches_and_not_from_one_slow_step():
    timer = LaunchTimer(pb.StepCosts(memory_ms=50))
    for took_s in (0.030, 0.500):
        timer.note_end(chunk_step(took_s=took_s))
    for _ in range(100):
        timer.note_launch(chunk_step(), 0.005)
    assert timer.wait_s(chunk_step(), True, 0) == pytest.approx(0.030 - 2 * 0.005 - 0.002)


def test_a_first_token_never_waits_for_a_launch():
    timer = LaunchTimer(pb.StepCosts(memory_ms=50))
    for _ in range(100):
        timer.note_launch(chunk_step(), 0.005)
    assert timer.wait_s(chunk_step(samples=True), True, 0.044) == 0
    assert timer.wait_s(chunk_step(samples=True), True, 0.046) is None


def test_with_no_stated_costs_it_launches_at_once():
    assert LaunchTimer(pb.StepCosts()).wait_s(chunk_step(), False, 0) == 0
