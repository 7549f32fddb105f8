"""Batches on a real PostgreSQL: some tests that ran on SQLite, and a run with kills."""

import pytest

from benchmarks.batches import kills
from tests.baton.gateway.batches.conftest import *  # noqa: F403
from tests.baton.gateway.batches.store.test_lines import *  # noqa: F403
from tests.baton.gateway.batches.test_routes import *  # noqa: F403
from tests.baton.gateway.batches.test_validation import *  # noqa: F403
from tests.integration.test_postgres import database_url as database_url
from tests.integration.test_postgres import server as server

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("batches on postgres")]


def test_each_line_has_one_right_result_whoever_is_killed(tmp_path, postgres):
    tally = kills.run(tmp_path, lines=2000, kills=7, postgres=postgres, seed=2)
    assert (tally.problems, tally.right) == ([], 2000)
    assert tally.unseeded and tally.kills.keys() == {*kills.VICTIMS}
