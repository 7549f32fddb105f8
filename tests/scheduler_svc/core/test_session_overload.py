"""Twice as many sessions as fit. Whole ones wait, and the scheduler's promises still hold."""

import pytest

from baton.workload.rows import TraceRow
from baton.workload.script import Script, Turn
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.run import play
from scheduler_svc.sim.settings import ClusterSettings

CLUSTER = ClusterSettings(prefill=0, decode=1, kv_tokens=32_768, block_tokens=128, host_gib=2)
SESSIONS, TURNS = 12, 12


def run(**settings):
    def turns(number):
        ids = list(range(100 * number, 100 * number + 20))
        row = TraceRow(number / 10, 8000, 20, ids, 20, priority=10, session_id=f"s{number}")
        return [Turn(row._replace(input_length=8000 + 20 * n, think_ms=100)) for n in range(TURNS)]

    urgent = [[Turn(TraceRow(at_s, 500, 4, max_tokens=4))] for at_s in range(1, 10)]
    script = Script([*map(turns, range(SESSIONS)), *urgent])
    rows, result = play(script, CLUSTER, CoreSettings(max_wait_s=3, **settings))
    assert all(record.outcome == "finished" for record in result.records)
    return [(rows[record.index], record) for record in result.records]


def computed_tokens(played):
    return sum(row.input_length - record.cached_tokens for row, record in played)


@pytest.mark.slow
def test_sessions_do_not_take_turns_to_evict_each_other():
    played = run()
    assert computed_tokens(played) < computed_tokens(run(sessions=False)) / 2
    waits_s = [(row.priority, each.first_token_s - each.arrival_s) for row, each in played]
    assert max(wait_s for priority, wait_s in waits_s if priority == 0) < 0.3
    assert max(wait_s for _, wait_s in waits_s) < 15
