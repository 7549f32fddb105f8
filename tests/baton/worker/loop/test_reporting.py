"""Which tokens the SDK holds back, and what makes it send them."""

import contextlib
import threading
import time
from array import array

import pytest

from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker import Engine, Output, serve
from tests.support.fakes.worker_script import ScriptedScheduler, batch, grant, place, whole
from tests.support.rigs.server_rig import until

NEVER_MS = 3_600_000


class Counting(Engine):
    """Answers 1, 2, 3 with 4, 5, 6. The step that gives `gate_at` waits for the gate."""

    def __init__(self, overlaps):
        self.overlaps = overlaps
        self.step_s, self.gate_at = 0, None
        self.at_gate, self.gate = threading.Event(), threading.Event()
        self.given = []  # by the steps that have ended
        self._last = []

    def describe(self):
        return pb.Hello(model=pb.ModelInfo(context_tokens=10_000, vocab_size=10**6))

    def step(self, work):
        return self.launch(work)()

    def launch(self, work):
        sampling = [item for item in work if item.samples]
        token_ids = self._last = [self._input(item) + 1 for item in sampling]
        logprobs = [
            common_pb2.Logprobs(chosen={"token_id": token_id})
            for item, token_id in zip(sampling, token_ids, strict=True)
            if item.sequence.place.sampling.HasField("logprobs")
        ]

        def wait():
            time.sleep(self.step_s)
            if self.gate_at in token_ids:
                self.at_gate.set()
                self.gate.wait()
            self.given += token_ids
            return Output(token_ids, logprobs)

        return wait

    def _input(self, item):
        return item.sequence.token_ids[-1] if item.fed_from is None else self._last[item.fed_from]


@pytest.fixture(params=[False, True], ids=["plain", "overlapping"])
def engine(request):
    return Counting(request.param)


@contextlib.asynccontextmanager
async def attached(engine, report_steps=4, interval_ms=NEVER_MS):
    """One answer is behind it, since the first decode of an epoch is never held."""
    async with ScriptedScheduler() as scheduler:
        scheduler.report_steps = report_steps
        scheduler.run(
            serve(lambda: engine, scheduler.address, name="w", report_interval_ms=interval_ms)
        )
        worker = await scheduler.joined("w")
        worker.order(*whole(99, [900], 2))
        await worker.answer(99)
        worker.reports.clear()
        try:
            yield worker
        finally:
            engine.gate.set()


def steps_held(worker):
    return [sum(run.steps for run in report.runs) for report in worker.reports]


async def test_a_first_token_and_an_end_go_at_once_and_the_rest_in_runs(engine):
    async with attached(engine) as worker:
        worker.order(*whole(1, [10], 11))
        assert await worker.answer(1) == list(range(11, 22))
    assert (worker.reports[0].token_ids, steps_held(worker)) == ([11], [0, 4, 4, 2])
    assert [report.step.context_tokens for report in worker.reports[1:]] == [5, 9, 11]


@pytest.mark.parametrize(("report_steps", "interval_ms"), [(0, NEVER_MS), (4, 0), (4, 1)])
async def test_each_step_is_reported_if_it_is_slow_or_runs_are_off(
    engine, report_steps, interval_ms
):
    engine.step_s = 0.02 * (interval_ms == 1)
    async with attached(engine, report_steps, interval_ms) as worker:
        worker.order(*whole(1, [10], 4))
        assert await worker.answer(1) == [11, 12, 13, 14]
    assert steps_held(worker) == [0, *[bool(report_steps)] * 3]


@pytest.mark.parametrize("tokens", [1, 3])
async def test_nothing_is_held_when_the_grant_is_used_up(engine, tokens):
    async with attached(engine) as worker:
        worker.order(place(1, [10], 50), batch((1, 0, 1)))
        for length in range(1 + tokens, 8, tokens):
            worker.order(grant(1, length))
            await worker.until(lambda length=length: len(worker.tokens[1]) == length)
    assert worker.tokens[1] == list(range(11, 18))


async def test_nothing_is_held_through_a_step_with_chunks(engine):
    engine.step_s, engine.gate_at = 0.005, 500_001
    async with attached(engine, report_steps=10_000) as worker:
        worker.order(*whole(1, [10], 9000))
        await until(lambda: 13 in engine.given)
        worker.order(*whole(2, [500_000], 1))
        await until(engine.at_gate.is_set)
        await worker.until(lambda: worker.tokens[1][-1:] == engine.given[-1:])
        assert worker.tokens[2] == []


@pytest.mark.parametrize(("order", "kind"), [("pause", "PAUSED"), ("release", "RELEASED")])
async def test_an_update_goes_with_the_tokens_before_it_of_every_sequence(engine, order, kind):
    engine.gate_at = 13
    async with attached(engine, report_steps=50) as worker:
        worker.order(place(2, [500]), *whole(1, [10], 50))
        await until(engine.at_gate.is_set)
        worker.order(pb.Order(**{order: 2}))
        if not engine.overlaps:
            engine.gate.set()
        await worker.next_update(2, kind)
        engine.gate.set()
        assert await worker.answer(1) == list(range(11, 61))
    update = next(report for report in worker.reports if report.updates)
    assert array("i", update.runs[0].token_ids)[0] == 12


async def test_logprobs_follow_the_order_of_the_runs(engine):
    async with attached(engine, report_steps=50) as worker:
        placed = place(1, [10], 4, logprobs=0), place(2, [20], 4), place(3, [30], 4, logprobs=0)
        chunks = batch((1, 0, 1), (2, 0, 1), (3, 0, 1))
        worker.order(*placed, chunks, grant(1), grant(2), grant(3, 2))
        await worker.answer(1)
    chosen = [[each.chosen.token_id for each in report.logprobs] for report in worker.reports]
    assert chosen == [[11, 31], [12, 32, 13, 14]]


async def test_an_engine_sees_packed_tokens_as_plain_ones(engine):
    async with attached(engine) as worker:
        engine.place = lambda sequence: seen.append(list(sequence.place.token_ids))
        seen, order = [], place(1, [], 2)
        order.place.packed_token_ids, order.place.prompt_tokens = array("i", [7, 300]).tobytes(), 2
        worker.order(order, batch((1, 0, 2)), grant(1))
        assert await worker.answer(1) == [301, 302]
    assert (worker.hello.abilities.packed_tokens, seen) == (True, [[7, 300]])
