import pytest

from baton.workload.rows import TraceRow
from baton.workload.script import Script, closed_loop
from baton.workload.summary import summarize, ttft_ms
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.run import play, simulate
from scheduler_svc.sim.settings import ClusterSettings

PAIR = ClusterSettings(prefill=1, decode=1, kv_tokens=4096, check=True)


def turn(arrival_s, input_length=100, **fields):
    return TraceRow(arrival_s, input_length, 20, **{"session_id": "a"} | fields)


def test_a_turn_is_sent_its_think_time_after_the_one_before_has_ended():
    rows = [turn(50, think_ms=2000), turn(1), turn(1.01, session_id="b")]
    sent, run = play(Script(closed_loop(rows)), PAIR, CoreSettings())
    later, first, other = run.records
    assert later.arrival_s == sent[0].arrival_s == pytest.approx(first.finish_s + 2)
    assert 0 < ttft_ms(later) < 20
    assert (first.arrival_s, other.arrival_s) == (1, 1.01)


def test_in_an_open_loop_the_timestamps_stand():
    first, second = simulate([turn(0), turn(0.01, think_ms=2000)], PAIR, CoreSettings()).records
    assert second.arrival_s == 0.01 < first.finish_s


def test_a_session_goes_on_after_a_turn_that_failed():
    rows = [turn(0, 5000), turn(0, 5000), turn(0)]
    _, run = play(Script(closed_loop(rows)), PAIR, CoreSettings())
    assert [record.outcome for record in run.records] == ["too_large", "too_large", "finished"]


def test_the_warm_up_is_played_and_not_counted():
    rows = [turn(0, 3000), turn(10), turn(20), turn(30)]
    sent, run = play(Script(closed_loop(rows), until_s=25, warm_up_s=5), PAIR, CoreSettings())
    summary = summarize(sent, run)
    assert (len(run.records), summary.requests, summary.input_tokens) == (3, 2, 200)
    assert len(run.gaps_ms) == len(simulate(rows[1:3], PAIR, CoreSettings()).gaps_ms)
