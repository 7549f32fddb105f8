"""The modelled worker's timing, under orders given by hand. All times are simulated."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from baton.costs import StepCosts, StepShape
from baton.profile import Overheads, Profile
from baton.v1 import worker_pb2 as pb
from baton.worker.loop.launch_timer import LaunchTimer
from baton.worker.loop.step import Step
from baton.workload.rows import TraceRow
from scheduler_svc.core.messages import Role, UpdateKind, WorkerSpec
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state import plan
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.clock import Clock
from scheduler_svc.sim.worker import LoopSettings, SimulatedWorker

# A step takes 10 ms, a token's KV 1 ms on a link, and a round trip 2 ms.
PROFILE = Profile(StepCosts(memory_ms=10), 10**6, 1024, link_gb_s=1, host_gib=1, message_ms=1)
PROMPT = 32


class Worker:
    def __init__(self, clock=None, profile=PROFILE, report_steps=8, **loop):
        spec = WorkerSpec(
            name="w",
            role=Role.MIXED,
            weights="w",
            context_tokens=1024,
            block_tokens=16,
            kv_bytes_per_token=10**6,
            kv_blocks=100,
            max_sequences=8,
            batch_tokens=512,
            costs=profile.costs,
            host_blocks=100,
            can_prefetch=True,
        )
        self.clock = clock or Clock()
        self.worker = SimulatedWorker(spec, profile, self.clock, LoopSettings(**loop), report_steps)
        self.worker.send = lambda report: self.reports.append((self.now_ms, report))
        self.payload = self  # so that it can be an order's source
        self.reports = []
        self.requests = {}

    @property
    def now_ms(self):
        return round(self.clock.now_s * 1e3, 3)

    def order(self, at_ms, *orders):
        self.clock.at(at_ms / 1e3, partial(self.worker.receive, orders))

    def prefill(self, at_ms, attempt, answer=100, grant=0):
        client = Client(attempt, TraceRow(0, PROMPT, answer))
        request = self.requests[attempt] = client.make_request(CoreSettings(), 0)
        request.limit = 1024
        self.order(
            at_ms,
            plan.Place(attempt, request, 0, hashes(attempt)),
            plan.Batch([plan.Chunk(attempt, 0, PROMPT)]),
            plan.Grants([attempt], [PROMPT + grant]),
        )

    def pull(self, at_ms, source, attempt):
        request = SimpleNamespace(
            payload=source.requests[attempt].payload, prompt_tokens=PROMPT, limit=1024, output=[0]
        )
        place = plan.Place(attempt, request, 1, hashes(attempt))
        self.order(at_ms, place, plan.Pull(attempt, source, attempt, PROMPT))

    def run(self):
        while self.clock.next_s < float("inf"):
            self.clock.tick()

    def times_ms(self, kind):
        self.run()
        return [ms for ms, report in self.reports for each in report.updates if each.kind is kind]

    def runs(self):
        self.run()
        return [(ms, run.steps) for ms, report in self.reports for run in report.runs]


def hashes(attempt):
    """Of the first block, which is half of the prompt."""
    return [attempt * 100]


def pair(**options):
    """The source has the KV of attempts 1 and 2 from 20 ms on."""
    source = Worker()
    source.prefill(0, 1)
    source.prefill(0, 2)
    return source, Worker(source.clock, **options)


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, [(20, 1), (50, 3), (80, 3), (90, 1)]),
        ({"report_interval_ms": 1000, "report_steps": 5}, [(20, 1), (70, 5), (90, 2)]),
        ({"report_interval_ms": 5}, [(ms, 1) for ms in range(20, 100, 10)]),
    ],
)
def test_decodes_are_held_until_they_are_due_or_no_step_follows(options, runs):
    worker = Worker(**options)
    worker.prefill(0, 1, grant=8)
    assert worker.runs() == runs
    assert (worker.reports[0][0], list(worker.reports[0][1].attempts)) == (10, [1])


def test_held_decodes_go_before_a_step_with_chunks():
    worker = Worker(report_interval_ms=1000)
    worker.prefill(0, 1, grant=8)
    worker.prefill(35, 2)
    assert worker.runs()[:3] == [(20, 1), (40, 2), (50, 1)]


def test_a_worker_that_cannot_send_runs_lists_each_steps_tokens():
    worker = Worker(report_interval_ms=None)
    worker.prefill(0, 1, grant=2)
    assert worker.runs() == []
    assert [(ms, *report.attempts) for ms, report in worker.reports] == [(10, 1), (20, 1), (30, 1)]


@pytest.mark.parametrize(
    ("overlap", "at_ms", "paused_ms"), [(True, 27, 30), (True, 29, 40), (False, 29, 30)]
)
def test_a_pause_waits_for_the_steps_under_way(overlap, at_ms, paused_ms):
    worker = Worker(overlap=overlap)
    worker.prefill(0, 1, grant=8)
    worker.order(at_ms, plan.Pause(1))
    assert worker.times_ms(UpdateKind.PAUSED) == [paused_ms]


@pytest.mark.parametrize("step_ms", [3, 10, 50])
def test_the_next_step_is_launched_when_the_real_loop_would(step_ms):
    running = Step([], {}, None)
    running.shape = StepShape(1)
    lead_ms = step_ms - 1e3 * LaunchTimer(pb.StepCosts(memory_ms=step_ms)).wait_s(running, False, 0)
    for late_ms, steps in ((-0.01, 2), (0.01, 3)):
        worker = Worker(profile=replace(PROFILE, costs=StepCosts(memory_ms=step_ms)))
        worker.prefill(0, 1, grant=8)
        worker.order(2 * step_ms - lead_ms + late_ms, plan.Pause(1))
        assert worker.times_ms(UpdateKind.PAUSED) == [steps * step_ms]


def test_a_stop_token_comes_too_late_for_the_step_that_was_launched():
    worker = Worker()
    worker.prefill(0, 1, answer=3, grant=8)
    assert worker.times_ms(UpdateKind.FINISHED) == [30]
    assert len(worker.worker.marks) == 4
    assert sum(steps for _, steps in worker.runs()) == 2


@pytest.mark.parametrize("overhead_ms", [0, 5])
def test_a_pull_takes_two_round_trips_and_its_time_on_the_link(overhead_ms):
    source, worker = pair(profile=replace(PROFILE, overheads=Overheads(transfer_ms=overhead_ms)))
    worker.pull(100, source, 1)
    assert worker.times_ms(UpdateKind.PULLED) == [136 + overhead_ms]


def test_pulls_from_one_source_share_its_link():
    source, first = pair()
    second = Worker(source.clock)
    first.pull(100, source, 1)
    second.pull(116, source, 2)
    assert first.times_ms(UpdateKind.PULLED) + second.times_ms(UpdateKind.PULLED) == [152, 168]


def test_a_released_pull_frees_the_link():
    source, worker = pair()
    worker.pull(100, source, 1)
    worker.pull(100, source, 2)
    worker.order(112, plan.Release(2))
    assert worker.times_ms(UpdateKind.PULLED) == [141]


def test_prefetched_blocks_are_cached_only_when_they_have_landed():
    source, worker = pair()
    worker.order(100, plan.Prefetch(source, 1, 0, hashes(1)))
    cached = []
    for at_s in (0.119, 0.121):
        worker.clock.at(at_s, lambda: cached.append(len(worker.worker.pool.cache)))
    worker.run()
    assert cached == [0, 1]


@pytest.mark.parametrize(("at_ms", "pulled_ms"), [(101, 140), (200, 220)])
def test_a_pull_waits_for_its_prefetch_and_copies_the_rest(at_ms, pulled_ms):
    source, worker = pair()
    worker.order(100, plan.Prefetch(source, 1, 0, hashes(1)))
    worker.pull(at_ms, source, 1)
    assert worker.times_ms(UpdateKind.PULLED) == [pulled_ms]


def test_a_swap_runs_beside_the_steps_and_shares_the_link_with_a_pull():
    source, worker = pair()
    source.prefill(90, 3, grant=8)
    source.order(102, plan.SwapOut(2))
    worker.pull(100, source, 1)
    assert source.times_ms(UpdateKind.SWAPPED_OUT) == [166]
    assert worker.times_ms(UpdateKind.PULLED) == [168]
    assert source.runs()[-1][0] == 180
