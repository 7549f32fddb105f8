"""The two promises under overload: urgent work is first, and nothing starves."""

import random

import pytest

from baton.workload.rows import TraceRow
from baton.workload.summary import summarize
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.sim.run import simulate
from scheduler_svc.sim.settings import ClusterSettings
from tests.support.scenario import Stage

PAIR = ClusterSettings(prefill=1, decode=1)
ONE = ClusterSettings(prefill=1, decode=0)


def job(count, prompt, answer, **fields):
    return [TraceRow(0, prompt, answer, max_tokens=answer, priority=10)._replace(**fields)] * count


def urgent(start_s, end_s, tpot_slo_ms=40, **fields):
    return [
        TraceRow(n / 2, 500, 20, (), 100, ttft_slo_ms=300, tpot_slo_ms=tpot_slo_ms, **fields)
        for n in range(2 * start_s, 2 * end_s)
    ]


def assert_all_on_time(rows, cluster, settings):
    summary = summarize(rows, simulate(rows, cluster, settings))
    assert summary.classes[0].attainment == 1
    assert summary.finished == len(rows)


@pytest.mark.slow
def test_urgent_requests_are_on_time_beside_an_overdue_job_with_default_settings():
    assert_all_on_time(job(2800, 2000, 1) + urgent(0, 65), PAIR, CoreSettings())


@pytest.mark.parametrize(
    ("batch", "cluster"),
    [
        pytest.param(job(200, 2000, 1), PAIR, id="many prompts"),
        pytest.param(job(3, 100_000, 2), PAIR, id="huge prompts"),
        pytest.param(job(100, 2000, 1, priority=5) + job(2, 30_000, 2), ONE, id="two priorities"),
        pytest.param(
            job(3, 1900, 300),
            ClusterSettings(prefill=1, decode=0, kv_tokens=2400),
            id="one takes all the KV",
        ),
        pytest.param(
            job(3, 100, 300),
            ClusterSettings(prefill=1, decode=0, max_sequences=1),
            id="one takes the only slot",
        ),
    ],
)
def test_urgent_requests_are_on_time_beside_an_overdue_job(batch, cluster):
    assert_all_on_time(batch + urgent(0, 6), cluster, CoreSettings(max_wait_s=1))


@pytest.mark.parametrize(("prompt", "late"), [(3000, 0), (9500, 1)])
def test_an_overdue_job_does_not_keep_its_tenants_quota_from_urgent_requests(prompt, late):
    """Only the turn of a request that needs the whole quota delays one."""
    settings = CoreSettings(max_wait_s=0.5, tenants={"t": TenantSettings(kv_quota_tokens=10_000)})
    rows = job(6, prompt, 300, tenant="t") + urgent(1, 8, tenant="t")
    first = summarize(rows, simulate(rows, PAIR, settings)).classes[0]
    assert first.requests - first.met <= late


def play(*commands):
    stage = Stage()
    stage.play(["settings max_wait_s=0.2", *commands])
    return stage


@pytest.mark.parametrize(
    ("setup", "fields"),
    [
        pytest.param(["worker w mixed blocks=100"], "", id="KV"),
        pytest.param(["tenant t kv_quota_tokens=1600", "worker w mixed"], "tenant=t", id="quota"),
    ],
)
def test_an_overdue_request_that_does_not_fit_lets_urgent_ones_by_and_preempts_last(setup, fields):
    stage = play(
        *setup,
        f"submit long prompt=400 answer=900 {fields}",
        f"submit big prompt=1400 priority=10 {fields}",
        "run ms=250",
    )
    assert stage.play([f"submit chat {fields}", "run ms=50"]) == ["end chat finished tokens=2"]
    lines = [line.split()[:2] for line in stage.play(["run big=ended"])]
    assert lines == [["preempt", "long"], ["end", "big"]]


def test_an_overdue_request_does_not_block_urgent_ones_that_need_the_same_workers():
    needs = "needs=tokens:logprobs"
    stage = play(
        "worker able mixed slots=2 features=tokens:logprobs",
        "worker plain mixed",
        f"submit batch count=3 answer=200 priority=10 {needs}",
        "run ms=250",
    )
    assert "end chat finished tokens=2" in stage.play([f"submit chat {needs}", "run ms=50"])


def test_the_share_of_time_is_of_the_workers_that_prefill():
    rows = job(60, 2000, 1) + job(60, 2000, 1, priority=0)
    settings = CoreSettings(max_wait_s=0.1, lending=False)
    records = simulate(rows, ClusterSettings(prefill=1, decode=19), settings).records
    urgent_done_s = max(record.finish_s for record in records[60:])
    assert 1 <= sum(record.finish_s < urgent_done_s for record in records[:60]) <= 5


def test_a_tenant_that_waits_for_its_own_quota_takes_turns_in_the_lane():
    rows = job(20, 500, 100, tenant="capped", priority=0)
    rows += [TraceRow(n * 0.04, 2048, 1, max_tokens=1) for n in range(150)]
    rows.append(TraceRow(0.1, 100, 1, max_tokens=1, priority=10))
    settings = CoreSettings(
        max_wait_s=0.3, tenants={"capped": TenantSettings(kv_quota_tokens=1000)}
    )
    cluster = ClusterSettings(prefill=1, decode=0, max_sequences=32)
    assert simulate(rows, cluster, settings).records[-1].finish_s < 6


def test_no_decode_skips_steps_when_that_gains_nothing():
    stage = play("worker w mixed", "submit batch priority=10 answer=50", "run ms=50")
    lines = stage.play(["submit chat answer=100 tpot_slo_ms=11", "run ms=480"])
    assert lines == ["end batch finished tokens=50"]


def test_a_quota_takes_no_needless_victim():
    stage = play(
        "tenant t kv_quota_tokens=1000",
        "worker w mixed",
        "submit small count=2 answer=50 priority=10 tenant=t",
        "submit large prompt=700 answer=50 priority=10 tenant=t",
        "run ms=100",
    )
    lines = stage.play(["submit chat prompt=400 tenant=t", "run chat=ended"])
    assert [line.split()[1] for line in lines if line.startswith("preempt")] == ["large"]


def test_passthroughs_pay_for_their_answers_ahead_since_they_cannot_yield_later():
    stage = play(
        "tenant t kv_quota_tokens=1000",
        "worker w mixed self_paced=true features=passthrough",
        "submit call count=3 answer=400 tenant=t needs=passthrough streams=false",
    )
    assert [line.split()[1] for line in stage.play(["run ms=100", "requests"])].count("queued") == 1


def test_less_urgent_decodes_take_turns_to_sit_out_for_a_tight_target():
    rows = job(40, 8000, 1000) + urgent(18, 21, tpot_slo_ms=15)
    run = simulate(rows, ONE, CoreSettings())
    assert max(step.decodes for step in run.steps["prefill-0"]) >= 40, "they never filled a step"
    assert summarize(rows, run).classes[0].attainment == 1
    assert not run.preemptions


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.05, 0.3])
def test_the_overdue_of_one_class_drain_oldest_first_at_their_share(share):
    draw = random.Random(0)
    rows = [
        TraceRow(n / 60, draw.choice((1000, 1000, 6000)), 2, (), 2, ttft_slo_ms=500)
        for n in range(900)
    ]
    records = simulate(rows, PAIR, CoreSettings(max_wait_s=2, overdue_share=share)).records
    start_s, end_s = 3, rows[-1].arrival_s
    late = [r for r in records if r.first_token_s - r.arrival_s > 2]
    drained = [r for r in late if start_s < r.first_token_s < end_s]
    worker_s = sum(rows[r.index].input_length for r in drained) * 0.027e-3
    assert worker_s / (2 * (end_s - start_s)) == pytest.approx(share, rel=0.25)
    left = [r for r in late if r.first_token_s >= end_s]
    assert max(r.arrival_s for r in drained) < min(r.arrival_s for r in left) + 0.2


def test_a_passthrough_that_keeps_losing_its_work_becomes_overdue_and_finishes():
    stage = Stage()
    stage.play(["worker e0 mixed self_paced=true slots=1 features=tokens:passthrough"])
    wasted_tokens, narrate = [], stage.sim.on_plan
    stage.sim.on_plan = lambda plan: (wasted_tokens.append(plan.wasted_tokens), narrate(plan))
    stage.play(["submit call priority=10 answer=1000 needs=passthrough streams=false"])
    lines = []
    for number in range(14):  # the call takes 5 s
        lines += stage.play(["run ms=3000", f"submit chat{number} answer=20"])
    restarts = sum(line.startswith("preempt call") for line in lines)
    assert "end call finished tokens=999" in lines
    assert restarts <= 10
    assert sum(wasted_tokens) == pytest.approx(restarts * 580, rel=0.35)


def test_requests_with_no_max_tokens_share_a_quota():
    rows = [TraceRow(0, 10, 50, tenant="t")] * 4
    settings = CoreSettings(tenants={"t": TenantSettings(kv_quota_tokens=100_000)})
    records = simulate(rows, PAIR, settings).records
    assert max(r.first_token_s for r in records) < min(r.finish_s for r in records)
