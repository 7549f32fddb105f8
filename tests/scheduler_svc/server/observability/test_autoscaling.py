"""The workers that a load is said to want."""

import random

import pytest

from baton.costs import StepCosts
from scheduler_svc.core.messages import BatchDone, Report, Role, WorkerSpec
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.plan import Batch
from scheduler_svc.server.observability.autoscaling import (
    SAMPLES,
    Demand,
    Rates,
    decode_need,
    prefill_need,
)

PROMPT_COSTS = StepCosts(compute_token_ms=0.1)  # 10,000 tokens a second


def core_with(*, costs=PROMPT_COSTS, kv_blocks=10_000, **settings):
    core = Scheduler(CoreSettings(**settings))
    sizes = {"context_tokens": 4096, "block_tokens": 16, "kv_bytes_per_token": 1}
    budgets = {"kv_blocks": kv_blocks, "max_sequences": 16, "batch_tokens": 4096}
    core.join(
        WorkerSpec(name="w", role=Role.MIXED, weights="v", costs=costs, **sizes, **budgets), 0
    )
    return core


def submit(core, count, **values):
    for index in range(count):
        core.submit(Request(f"r{index}", 100, 0.0, max_tokens=12, **values), 0)


def decoding(core, count, **values):
    submit(core, count, **values)
    (worker,) = core.workers

    def new_batches():
        return [order for order in core.plan(0).orders.get(worker, ()) if isinstance(order, Batch)]

    batches = new_batches()
    while batches:
        chunks = batches.pop(0).chunks
        ends, attempts = [c.end for c in chunks], [c.attempt for c in chunks]
        core.report(worker, Report(None, BatchDone(ends, ends), attempts, [0] * len(chunks)), 0)
        batches += new_batches()
    assert len(worker.decoding) == count
    return core


def test_prefill_needs_the_time_of_its_tokens_and_of_catching_up():
    core = core_with()
    assert prefill_need(core.state, Rates(prefilled_tokens=25_000)) == pytest.approx(2.5)
    submit(core, 600)  # 6 s of work, to be done in 30
    assert prefill_need(core.state, Rates(prefilled_tokens=25_000)) == pytest.approx(2.7)


@pytest.mark.parametrize(
    ("kv_blocks", "tpot_slo_ms", "holds"),
    [(10_000, 0, 16), (70, 0, 10), (10_000, 15, 5), (10_000, 1, 16)],
    ids=["slots", "kv", "time", "a hopeless target"],
)
def test_decode_needs_whichever_runs_out_first(kv_blocks, tpot_slo_ms, holds):
    core = core_with(costs=StepCosts(memory_ms=10, decode_ms=1), kv_blocks=kv_blocks)
    state = decoding(core, 8, tpot_slo_ms=tpot_slo_ms).state
    assert decode_need(state, Rates()) == pytest.approx(8 / holds)


def test_short_answers_that_wait_can_share_slots():
    core = decoding(core_with(), 16)
    submit(core, 160)
    assert decode_need(core.state, Rates(finished=16 / 3)) == pytest.approx(2)  # 3 s each
    assert decode_need(core.state, Rates(finished=16 / 300)) == pytest.approx(11)


def test_a_backlog_that_a_quota_holds_back_wants_no_workers():
    core = core_with(tenants={"capped": TenantSettings(kv_quota_tokens=200)})
    submit(core, 600, tenant="capped")
    assert (prefill_need(core.state, Rates()), decode_need(core.state, Rates())) == (0, 0)


def counts(demand, needs, present=1):
    for need in needs:
        demand.add(Role.DECODE, need, present)
        yield demand.wanted[Role.DECODE]


def test_the_count_rises_holds_through_noise_at_a_boundary_and_falls_to_one():
    demand, noise = Demand(), random.Random(1)
    assert list(counts(demand, [3.0] * SAMPLES))[-1] == 4
    wavering = list(counts(demand, [3.2 + noise.uniform(-2, 2) for _ in range(1000)]))
    assert wavering == sorted(wavering) and wavering[-1] == 5
    falling = list(counts(demand, [0.0] * SAMPLES, present=5))
    assert falling == sorted(falling, reverse=True) and falling[-1] == 1


def test_a_new_scheduler_keeps_the_workers_that_it_finds_for_a_minute():
    assert list(counts(Demand(), [0.0] * SAMPLES, present=8)) == [8] * (SAMPLES - 1) + [1]
