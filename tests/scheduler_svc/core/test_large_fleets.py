"""The work of a decision, counted in calls, does not grow with what it need not look at."""

import sys

import pytest

from baton.workload.rows import TraceRow
from benchmarks.scaling import probes
from benchmarks.scaling import timed as timed_module
from benchmarks.scaling.timed import TimedCluster
from scheduler_svc.core.messages import Role
from scheduler_svc.sim.client import Client


@pytest.fixture
def counted(monkeypatch):
    """The probes' clock becomes a count of the calls that were made."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    def clock():
        sys.setprofile(None if sys.getprofile() else count)
        return calls

    monkeypatch.setattr(timed_module, "process_time", clock)
    yield
    sys.setprofile(None)


@pytest.mark.parametrize(
    ("probe", "small", "large"),
    [
        (lambda quotas: sum(probes.waiting_tenants(300, quotas)), False, True),
        (lambda priorities: probes.refusal(600, priorities), 3, 600),
        (lambda workers: probes.restart_after_death(workers, 8), 16, 128),
    ],
    ids=["quotas", "refusal", "death"],
)
def test_one_caller_s_input_does_not_cost_everyone(counted, probe, small, large):
    assert 0 < probe(large) < 2 * probe(small)


def test_a_first_request_for_logprobs_looks_at_no_pairs_of_workers(counted):
    """It does build the indexes, once."""
    assert probes.logprobs_request(256) < 16 * probes.logprobs_request(16)


def serve(sim, row):
    sim.submit(client := Client(sim.ended + len(sim.live), row))
    sim.run(done=lambda: client.record.first_token_s)
    return client


def test_a_prompt_finds_the_one_worker_that_has_its_prefix():
    sim = TimedCluster()
    for number in range(40):
        sim.add_worker(name=f"w{number}")
    first = serve(sim, TraceRow(0, 8192, 500, tuple(range(16)), max_tokens=500))
    turn = serve(sim, TraceRow(0, 8704, 1, tuple(range(17)), max_tokens=1))
    assert first.request.attempt and turn.request.cached_tokens > 8000


def test_an_urgent_request_finds_the_one_worker_that_has_a_victim():
    sim = TimedCluster()
    for number in range(40):
        sim.add_worker(name=f"w{number}", role=Role.MIXED, max_sequences=1)
    rows = [TraceRow(0, 16, 5000, priority=10 * (number == 23)) for number in range(40)]
    running = [serve(sim, row) for row in rows]
    began_s = sim.clock.now_s
    urgent = serve(sim, TraceRow(0, 16, 2))
    assert urgent.record.first_token_s - began_s < 0.05
    assert [number for number, each in enumerate(running) if each.request.preemptions] == [23]
