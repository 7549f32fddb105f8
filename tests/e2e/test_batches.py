"""Short forms of the scripts in benchmarks/batches."""

import pytest

from benchmarks.batches import big_file, kills

pytestmark = pytest.mark.slow


def test_each_line_has_one_right_result_whoever_is_killed(tmp_path):
    tally = kills.run(tmp_path, lines=1500, kills=4, postgres=None, seed=1)
    assert (tally.problems, tally.right) == ([], 1500)
    assert tally.unseeded and tally.kills.keys() == {"gateway", "scheduler", "decode", "prefill"}


def test_a_gateway_does_not_grow_with_the_file(tmp_path):
    results, phases = big_file.run(tmp_path, file_bytes=60 * 10**6, lines=2000)
    assert results == 2000
    # The database's libraries take about 20 MB, and the lines that run up to 32 MiB more.
    assert phases.pop("run and download").growth_mb < 20 + 60
    assert max(seen.growth_mb for seen in phases.values()) < 50
