"""Time on a GPU is scarce, so a fault in one part must cost no other, and show its cause."""

import asyncio
import json
import math
from types import SimpleNamespace

import pytest

from benchmarks import gpu, gpu_serving, step_times
from benchmarks.gpu_load import Load, exit_after
from tests.support.cluster import Cluster
from worker_runtime.backend import LoadError


def test_a_part_that_hangs_leaves_time_for_the_others(monkeypatch):
    limits_s = {}

    def run_part(part, flags, figures, limit_s):
        limits_s[part] = limit_s
        return part != "steps"

    monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=lambda: sum(limits_s.values())))
    monkeypatch.setattr(gpu, "run_part", run_part)
    assert gpu.run_parts(gpu.PARTS, [], None, 560) == ["steps"]
    assert limits_s == {"steps": 350, "reference": 70, "mixed": 70, "split": 70}


@pytest.mark.slow
def test_a_part_that_overruns_keeps_its_output_and_shows_where_it_was(capfd):
    script = "import signal\nprint('a figure')\ndef stuck(): signal.pause()\nstuck()"
    assert not gpu.run_python(["-c", script], limit_s=3)
    out, err = capfd.readouterr()
    assert out == "a figure\n"
    assert "in stuck" in err


@pytest.mark.slow
async def test_a_worker_that_dies_ends_the_measurement_and_earlier_figures_stand(tmp_path):
    load = Load(shrink=32, device="cpu", figures=tmp_path / "figures.jsonl")
    with Cluster(tmp_path) as cluster:
        worker = cluster.add("decode", mixed=True)
        await asyncio.to_thread(cluster.wait_ready)
        await gpu_serving.measure(load, cluster, worker, "first")
        asyncio.get_running_loop().call_soon(worker.process.kill)
        with pytest.raises(ExceptionGroup) as raised:
            await gpu_serving.measure(load, cluster, worker, "second")
    assert raised.group_contains(RuntimeError, match="decode-0 exited with status -9")
    assert json.loads(load.figures.read_text())["layout"] == "first"


def test_a_baseline_that_fails_costs_only_its_own_figure(capsys):
    plain = SimpleNamespace(step_ms=lambda *point: 1 / 0)
    assert math.isnan(step_times.plain_step_ms(plain, step_times.Point(1, 1, 1)))
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_failed_load_shows_its_whole_cause(capsys):
    error = LoadError("cannot build the GPU kernels (at 5:4:)")
    error.__cause__ = RuntimeError("at 5:4:\nwhat the compiler said")
    with pytest.raises(SystemExit, match="cannot build"):
        exit_after(error)
    assert "what the compiler said" in capsys.readouterr().err
