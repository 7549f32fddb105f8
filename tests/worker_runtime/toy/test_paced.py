"""Pacing, on a clock that only the test and the engine's own sleeps move."""

from types import SimpleNamespace

import pytest

from baton.costs import StepCosts
from baton.worker import Sequence, Work
from tests.support.fakes.worker_script import place
from worker_runtime.host.sizing import HostBudget
from worker_runtime.settings import WorkerSettings
from worker_runtime.toy import ToyModel, paced


class LateClock:
    """Every sleep lasts 0.2 ms too long."""

    now_s = 0.0

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds + 0.0002


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(paced, "time", LateClock())
    return paced.time


@pytest.fixture
def launch():
    """Launches a step of 2 tokens, which costs 3 ms."""
    costs, server = StepCosts(memory_ms=1, memory_token_ms=1), SimpleNamespace(certificates=None)
    engine = paced.PacedEngine(
        ToyModel(1, 16), costs, WorkerSettings(model="toy"), server, HostBudget()
    )
    sequence = Sequence(place(1, [7, 7]).place, 10)
    engine.place(sequence)
    yield lambda: engine.launch([Work(sequence, 0, 2, True)])
    engine.close()


def test_steps_launched_ahead_follow_each_other_and_late_timers_do_not_add_up(clock, launch):
    wait = launch()
    for _ in range(99):
        wait, last = launch(), wait
        last()
    wait()
    assert clock.now_s * 1000 == pytest.approx(100 * 3 + 0.2)


def test_time_with_nothing_launched_is_lost(clock, launch):
    launch()()
    launch()()
    assert clock.now_s * 1000 == pytest.approx(2 * 3.2)
