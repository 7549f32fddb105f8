import math

import pytest

from baton.workload.rows import RequestRecord, Run, TraceRow
from baton.workload.summary import summarize
from scheduler_svc.sim.search import FleetSearch, Trial, highest_rate

ROWS = [TraceRow(0, 1, 1, ttft_slo_ms=1000)] * 20


def trial(load, prefill=1, decode=1):
    """Nine in ten requests meet their target at a load of 1, and fewer above it."""
    records = [RequestRecord(n, 0, "finished", "", load * n / 17, 2 * load, 1) for n in range(20)]
    return Trial(ROWS, prefill, decode, Run(records), summarize(ROWS, Run(records)))


def search(goodput, **options):
    tried = []
    found = highest_rate(lambda rate: tried.append(rate) or rate <= goodput, 10, 1.02, **options)
    return found, tried


@pytest.mark.parametrize("first_step", [None, 1.4])
@pytest.mark.parametrize("goodput", [0.6, 9, 14.5, 400])
def test_goodput_is_found_within_two_percent_from_any_guess(goodput, first_step):
    found, tried = search(goodput, first_step=first_step)
    assert goodput / 1.021 <= found <= goodput
    assert found in tried and len(tried) <= 17


def test_a_good_guess_costs_two_runs():
    assert search(10.1) == (10, [10, 10.2])


def test_the_search_ends_when_every_rate_fails_or_passes_or_its_runs_are_spent():
    assert search(0)[0] == 0
    assert 10_000 < search(math.inf)[0] < math.inf
    assert len(search(400, max_runs=3)[1]) == 3


def fleet_search(prefill_needed, decode_needed, most=64):
    def measure(prefill, decode):
        return trial(
            max(prefill_needed / (prefill or 1e-3), decode_needed / decode), prefill, decode
        )

    return FleetSearch(measure, prefill_share=0.5, attainment=0.9, least=2, most=most)


@pytest.mark.parametrize("guess", [1, 9, 100])
@pytest.mark.parametrize("needed", [(1, 1), (2, 7), (6, 1)])
def test_the_fewest_gpus_and_their_split_are_found_from_any_guess(needed, guess):
    best = fleet_search(*needed).run(guess)
    assert (best.prefill, best.decode) == needed


def test_the_largest_fleet_is_returned_when_it_falls_short():
    best = fleet_search(5, 5, most=6).run(2)
    assert (best.prefill, best.decode, best.summary.sustains(0.9)) == (3, 3, False)
