"""Runs `inside.py` in vLLM's environment, which is too slow to import more than once."""

import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

ROOT = Path(__file__).resolve().parents[3]
PYTHON = ROOT / "build/tools/vllm/bin/python"


@pytest.mark.timeout(900)
def test_the_plug_in_works_in_vllms_real_engine_loop(tmp_path):
    assert PYTHON.exists(), "vLLM is not installed: run `make tools`"
    tests = Path(__file__).with_name("inside.py")
    flags = ["--verbose", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    run = subprocess.run(
        [PYTHON, "-m", "pytest", *flags, tests], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
