import pstats
import re
import subprocess
import sys

import pytest

from baton.workload.rows import TraceRow
from benchmarks.fleet.traffic import TYPICAL_STEP_S, make_traffic
from benchmarks.goodput import CONVERSATIONS
from tests.compatibility.release import ROOT


def run_fleet(*arguments):
    command = [sys.executable, "-m", "benchmarks.fleet", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)


@pytest.fixture
def traces(tmp_path):
    rows = [f"2023-11-16 18:15:{n:02}.0000000,{100 * n},{n}" for n in range(1, 31)]
    header = "TIMESTAMP,ContextTokens,GeneratedTokens"
    (tmp_path / CONVERSATIONS).write_text("\n".join([header, *rows]))
    return tmp_path


def test_a_tiny_fleet_is_served_and_profiled(traces):
    profile = traces / "scheduler.prof"
    done = run_fleet(traces, "--workers=2", "--requests=30", "--ramp-s=0.2", "--profile", profile)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"tokens served +(\d+)%", done.stdout)[1]) > 0
    assert float(re.search(r"GPUs a scheduler +([\d.]+)", done.stdout)[1]) > 0
    assert "submit" in pstats.Stats(str(profile)).get_stats_profile().func_profiles


def test_a_short_ramp_leaves_as_much_to_decode_as_a_long_one():
    rows = [TraceRow(n, 100, 50 + 10 * n) for n in range(50)]

    def tokens_left(ramp_s):
        arrivals = make_traffic(rows, 64, ramp_s, requests=10).arrivals
        left = [a.script.output_tokens + a.at_s / TYPICAL_STEP_S for a in arrivals if a.at_s < 0]
        return sum(max(0, tokens) for tokens in left)

    assert tokens_left(1) == pytest.approx(tokens_left(15), rel=0.03)
