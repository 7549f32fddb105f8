import json

import pytest

from benchmarks.gpu import host_loads, main, report


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_worker_is_measured_and_every_row_has_a_verdict(job, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(main.TINY))
    job = job._replace(name="host", model=str(tmp_path), device="cpu", shrink=64)
    host_loads.measure(job)
    runs = job.results.read()
    assert all(figure > 0 for figure in runs[job.run]["host"].values())
    text = report.render(runs)
    assert text.count("| met |") + text.count("**missed**") == 3
