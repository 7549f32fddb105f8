import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_benchmark_prints_a_row_for_each_point(checkpoints, pytestconfig):
    script = pytestconfig.rootpath / "benchmarks/step_times.py"
    flags = ["--model", checkpoints["llama"], "--device", "cpu", "--shrink", "32"]
    rows = subprocess.check_output([sys.executable, script, *flags], text=True).splitlines()[-5:]
    assert [row.split(" | ")[0] for row in rows] == [
        "| decode, 1 of 32",
        "| decode, 2 of 32",
        "| decode, 8 of 32",
        "| prefill, 64 after 0",
        "| prefill, 64 after 512",
    ]
