import pytest

from benchmarks.batches import kills

pytestmark = pytest.mark.integration


def test_each_line_has_one_right_result_whoever_is_killed(tmp_path, postgres):
    tally = kills.run(tmp_path, lines=2000, kills=7, postgres=postgres, seed=2)
    assert (tally.problems, tally.right) == ([], 2000)
    assert tally.unseeded and tally.kills.keys() == {*kills.VICTIMS}
