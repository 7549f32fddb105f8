import pytest

from benchmarks.gpu.job import Job


@pytest.fixture
def job(tmp_path):
    return Job("mixed", 1.0, str(tmp_path), "toy", "cpu", shrink=32, fast_paths="auto")
