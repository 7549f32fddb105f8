"""The jobs that check and time nothing: the doctor, and the GPU tests."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.gpu.job import Job

ROOT = Path(__file__).resolve().parents[2]


def doctor(job: Job) -> None:
    flags = ["--json", f"--device={job.device}", f"--fast-paths={job.fast_paths}"]
    command = [sys.executable, "-m", "baton_cli", "doctor", *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.stdout:
        print(done.stdout)
        (job.results.folder / "doctor.json").write_text(done.stdout)
        report = json.loads(done.stdout)
        outcomes = [verdict["outcome"] for verdict in report["fast_paths"].values()]
        faulty = sum(outcome not in ("ok", "not applicable", "left out") for outcome in outcomes)
        job.record(hardware=report["device"] or "none", ok=outcomes.count("ok"), faulty=faulty)
    sys.exit(done.returncode)


class Counting:
    """A plug-in for pytest, which records the counts after each test."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._counts = Counter(passed=0, skipped=0, failed=0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._count(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._count(report)

    def _count(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self._counts[report.outcome] += 1
        self._job.record(**self._counts)
        if report.failed:  # now, since the summary never comes if time runs out
            print(f"\n{report.nodeid} failed:\n{report.longreprtext}")


def tests(job: Job) -> None:
    if job.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            sys.exit("torch sees no GPU, so the tests would be skipped")
    flags = ["-m", "gpu", "-v", "--tb=short", "--no-summary", "--continue-on-collection-errors"]
    # A test that hangs in the driver takes its process with it, and xdist starts another.
    flags += ["--numprocesses", str(job.size(4)), "--timeout-method=thread"]
    if job.is_tiny:
        flags += ["-k", "swiglu or graphs_give"]
    sys.exit(pytest.main([*flags, "-p", "no:cacheprovider", f"{ROOT}/tests"], [Counting(job)]))
