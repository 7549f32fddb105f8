import random
from collections import Counter

import pytest

from baton.gateway.cells.choice import choose, forecast
from baton.v1.scheduler_pb2 import GetLoadResponse


def cell(sent_requests=0, sent_tokens=0, **load):
    usual = {"free_slots": 8, "slots": 8, "room_tokens": 1000, "backlog_ms_per_token": 0.1}
    return forecast(GetLoadResponse(ready=True, **usual | load), sent_requests, sent_tokens, 100)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (cell(), cell(backlog_ms=30)),
        (cell(backlog_ms=30), cell(sent_tokens=1000)),
        (cell(free_slots=1), cell(free_slots=0, preemptible_slots=8)),
        (cell(free_slots=0, preemptible_slots=1), cell(free_slots=0, slots=100_000)),
        (cell(backlog_ms=500), cell(sent_requests=8)),
        (cell(backlog_ms=500), cell(waiting_ahead=8)),
        (cell(backlog_ms=500), cell(room_tokens=99)),
        (cell(free_slots=0, waiting_ahead=40, slots=80), cell(free_slots=0, waiting_ahead=20)),
    ],
)
def test_it_goes_where_it_would_start_soonest(better, worse):
    assert {choose({"worse": worse, "better": better}) for _ in range(50)} == {"better"}


def test_gateways_that_see_the_same_spread_in_proportion_to_the_room(monkeypatch):
    monkeypatch.setattr(random, "choices", random.Random(0).choices)
    cells = {"small": cell(free_slots=10), "large": cell(free_slots=30, backlog_ms=5)}
    assert Counter(choose(cells) for _ in range(1000))["small"] == pytest.approx(250, abs=50)
