import math

import pytest

from baton.workload.rows import RequestRecord, Run, TraceRow
from baton.workload.summary import summarize
from scheduler_svc.sim.search import FleetSearch, RateSearch, Trial

ROWS = [TraceRow(0, 1, 1, ttft_slo_ms=1000)] * 20


def trial(load, prefill=1, decode=1):
    """Nine in ten requests meet their target at a load of 1, and fewer above it."""
    records = [RequestRecord(n, 0, "finished", "", load * n / 17, 2 * load, 1) for n in range(20)]
    return Trial(ROWS, prefill, decode, Run(records), summarize(ROWS, Run(records)))


def rate_search(goodput):
    return RateSearch(lambda rate: trial(rate / goodput), guess_per_s=10, attainment=0.9)


@pytest.mark.parametrize("goodput", [0.3, 9, 14.5, 400])
def test_goodput_is_found_within_two_percent_from_any_guess(goodput):
    search = rate_search(goodput)
    search.run()
    assert goodput / 1.02 <= search.passed_per_s <= goodput
    assert search.best.summary.attainment >= 0.9
    assert len(search.curve) <= 12


@pytest.mark.parametrize(("goodput", "bounds"), [(1e-9, (0, 10 / 64)), (1e9, (640, math.inf))])
def test_the_search_ends_when_every_rate_fails_or_passes(goodput, bounds):
    search = rate_search(goodput)
    search.run()
    assert (search.passed_per_s, search.failed_per_s) == bounds


def test_a_sketch_spends_its_runs_on_both_sides_of_the_goodput():
    search = rate_search(12)
    search.sketch(5)
    assert [round(point.rate_per_s) for point in search.curve] == [7, 10, 12, 14, 20]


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
