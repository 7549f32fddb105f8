import pytest

from baton.config.settings import SettingError
from baton.workload.rows import TraceRow
from baton.workload.shaping import ShapingSettings, shape

ROWS = [TraceRow(at_s, 10, 5) for at_s in (0, 8, 2, 4)]


@pytest.mark.parametrize("options", [{"rate": 2}, {"speedup": 4}])
def test_scaling_keeps_the_pattern_of_arrivals(options):
    rows = shape(ROWS, ShapingSettings(**options), {})
    assert [row.arrival_s for row in rows] == [0, 2, 0.5, 1]
    assert {row.max_tokens for row in rows} == {None}


def test_requests_that_come_at_once_have_no_rate():
    with pytest.raises(SettingError, match="no rate to scale"):
        shape(ROWS[:1] * 3, ShapingSettings(rate=2), {})


def test_own_targets_come_first_then_the_priority_then_the_flags():
    rows = [TraceRow(0, 1, 1, max_tokens=7, ttft_slo_ms=1), ROWS[0], ROWS[0]._replace(priority=5)]
    settings = ShapingSettings(ttft_slo_ms=3, tpot_slo_ms=30, max_tokens=99)
    shaped = shape(rows, settings, {0: (2, 0)})
    assert [(row.ttft_slo_ms, row.tpot_slo_ms, row.max_tokens) for row in shaped] == [
        (1, 30, 7),
        (2, 30, 99),
        (3, 30, 99),
    ]
