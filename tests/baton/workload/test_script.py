import pytest

from baton.workload.rows import RequestRecord, Run, TraceRow
from baton.workload.script import Script, closed_loop, with_think_times


def turn(arrival_s, **fields):
    return TraceRow(arrival_s, 10, 100, **{"session_id": "a"} | fields)


@pytest.mark.parametrize(
    ("first", "second", "think_ms"),
    [
        (turn(1), turn(13), 12_000),
        (turn(1, ttft_slo_ms=5000, tpot_slo_ms=50), turn(13), 2000),
        (turn(1, ttft_slo_ms=5000, tpot_slo_ms=50), turn(2), 0),
        (turn(1), turn(13, think_ms=0), 0),
        (turn(1), turn(13, tenant="other"), None),
        (turn(1, session_id=""), turn(13, session_id=""), None),
    ],
)
def test_a_think_time_is_given_or_is_what_the_targets_leave_of_the_gap(first, second, think_ms):
    assert [row.think_ms for row in with_think_times([second, first])] == [think_ms, None]


def test_records_come_back_in_the_order_of_the_file():
    script = Script(closed_loop([turn(5), turn(0), turn(3, session_id="b")], numbers=[4, 7, 8]))
    assert [row.arrival_s for row in script.rows] == [0, 3]
    assert (script.follow(1, 4), script.follow(0, 2), script.follow(2, 9)) == (None, 2, None)
    records = [RequestRecord(place, row.arrival_s) for place, row in enumerate(script.rows)]
    rows, run = script.played(Run(records))
    assert [(record.index, record.arrival_s) for record in run.records] == [(4, 7), (7, 0), (8, 3)]
    assert [row.arrival_s for row in rows] == [7, 0, 3]
