"""Promises that take more requests to show than a text scenario can hold."""

import random
from collections import Counter

import pytest

from baton.workload.rows import TraceRow
from scheduler_svc.core.policies import BUILT_IN
from scheduler_svc.core.settings import CoreSettings, Targets, TenantSettings
from scheduler_svc.sim.run import simulate
from scheduler_svc.sim.settings import ClusterSettings
from tests.support.scenario import Stage


def test_fifty_requests_are_all_seen_waiting_and_start_by_priority_then_arrival():
    priorities = random.Random(0).choices([0, 5, 10], k=50)
    stage = Stage()
    stage.play(["worker p0 prefill", "worker d0 decode slots=1", "submit first answer=20"])
    stage.play(["run first=decoding"])
    for number, priority in enumerate(priorities):
        stage.play([f"submit r{number} priority={priority}", "run ms=1"])
    assert stage.sim.core.waiting == 50
    placed = [line.split()[1] for line in stage.play(["show place", "run"])]
    assert placed == [f"r{n}" for n in sorted(range(50), key=priorities.__getitem__)]


@pytest.mark.parametrize("lending", [True, False])
@pytest.mark.parametrize("rival_priority", [0, 10])
@pytest.mark.parametrize("policy", BUILT_IN)
def test_nobody_starves_under_endless_arrivals(policy, rival_priority, lending):
    """The rivals are more urgent or equal, shorter, cached, and have deadlines."""
    rivals = [
        TraceRow(n * 0.02, 64, 12, (1,), 100, priority=rival_priority, ttft_slo_ms=60_000)
        for n in range(150)
    ]
    patient = TraceRow(0.2, 600, 30, (2,), max_tokens=30, priority=10)
    cluster = ClusterSettings(prefill=1, decode=1, kv_tokens=704, max_sequences=2)
    run = simulate(
        [*rivals, patient], cluster, CoreSettings(policy=policy, max_wait_s=1, lending=lending)
    )
    record = run.records[-1]
    assert record.outcome == "finished"
    assert record.first_token_s - record.arrival_s < 2  # an overdue rival may go first
    assert record.finish_s < rivals[-1].arrival_s, "it finished only once the arrivals had ended"


def tokens_by_tenant(rows, records, start_s, end_s):
    served = Counter()
    for row, record in zip(rows, records, strict=True):
        if start_s <= record.first_token_s < end_s:
            served[row.tenant] += row.input_length
        writing_s = record.finish_s - record.first_token_s
        overlap_s = min(end_s, record.finish_s) - max(start_s, record.first_token_s)
        served[row.tenant] += record.output_tokens * max(0, overlap_s) / writing_s
    return served


@pytest.mark.parametrize(("weight", "lending"), [(1, True), (1, False), (3, True)])
def test_tenants_share_tokens_by_weight_though_one_sends_ten_times_as_much(weight, lending):
    draw = random.Random(1)

    def requests(tenant, count, longest_answer):
        return [
            TraceRow(
                draw.uniform(0, 1),
                draw.randint(20, 200),
                draw.randint(2, longest_answer),
                max_tokens=200,
                tenant=tenant,
            )
            for _ in range(count)
        ]

    rows = requests("loud", 1000, 60) + requests("quiet", 100, 20)
    settings = CoreSettings(lending=lending, tenants={"loud": TenantSettings(weight=weight)})
    records = simulate(
        rows, ClusterSettings(prefill=1, decode=1, max_sequences=4), settings
    ).records
    both_wait_until_s = max(record.first_token_s for record in records[1000:])
    served = tokens_by_tenant(rows, records, 0.3, both_wait_until_s)
    assert served["loud"] / served["quiet"] == pytest.approx(weight, rel=0.1)


def test_a_priority_has_default_targets_that_a_request_may_override():
    stage = Stage()
    stage.settings(priorities={10: Targets(ttft_slo_ms=500, tpot_slo_ms=40)})
    stage.play(["submit a priority=10", "submit b priority=10 ttft_slo_ms=90", "submit c"])
    targets = {r.id: (r.ttft_slo_ms, r.tpot_slo_ms) for r in stage.sim.core.requests(3)}
    assert targets == {"a": (500, 40), "b": (90, 40), "c": (0, 0)}


def test_answers_that_are_ahead_slow_to_their_target_while_prompts_press():
    def tokens_in_two_busy_seconds(ttft_slo_ms):
        rows = [TraceRow(0, 100, 200, max_tokens=200, tpot_slo_ms=200)]
        rows += [TraceRow(0.3, 2000, 1, max_tokens=1, ttft_slo_ms=ttft_slo_ms)] * 90
        run = simulate(rows, ClusterSettings(prefill=1, decode=0), CoreSettings())
        assert not run.preemptions
        return sum(step.decodes for step in run.steps["prefill-0"] if 2 <= step.start_s < 4)

    assert tokens_in_two_busy_seconds(60_000) == pytest.approx(2 / 0.2, abs=1)
    assert tokens_in_two_busy_seconds(0) > 35


@pytest.mark.parametrize(("ttft_slo_ms", "sit_out"), [(200, True), (2000, False)])
def test_less_urgent_decodes_sit_out_only_for_a_prompt_that_would_be_late(ttft_slo_ms, sit_out):
    rows = [TraceRow(0, 4000, 400, max_tokens=400, priority=10)] * 60
    rows.append(TraceRow(9, 4000, 1, max_tokens=1, ttft_slo_ms=ttft_slo_ms))
    run = simulate(rows, ClusterSettings(prefill=1, decode=0, max_sequences=64), CoreSettings())
    beside = {
        s.decodes > 0 for s in run.steps["prefill-0"] if s.start_s > 9 and s.chunk_tokens > 1500
    }
    assert beside == {not sit_out}
    assert run.records[-1].first_token_s < 9 + ttft_slo_ms / 1e3
    assert not run.preemptions


def test_the_reserve_for_answers_falls_while_all_goes_well_and_rises_after_an_eviction():
    stage = Stage()
    stage.play(["worker m0 mixed blocks=20", "submit warm answer=300", "run ms=1"])
    reserve = stage.sim.core.workers[0].growth
    first = reserve.ratio
    stage.play(["run"])
    calm = reserve.ratio
    stage.play(["submit r count=2 answer=300", "run r1=yielding"])
    assert first > 4 * calm
    assert reserve.ratio > calm
