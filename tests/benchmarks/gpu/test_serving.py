import asyncio

import pytest

from benchmarks.gpu import serving
from benchmarks.gpu.job import Failures
from tests.support.cluster import Cluster


@pytest.mark.slow
async def test_a_worker_that_dies_ends_the_job_and_earlier_figures_stand(job, tmp_path):
    with Cluster(tmp_path) as cluster:
        worker = cluster.add("decode", mixed=True, max_sequences=8)
        await asyncio.to_thread(cluster.wait_ready)
        with Failures() as failures:
            await serving.measure(job, cluster, worker, failures)
        asyncio.get_running_loop().call_soon(worker.process.kill)
        with pytest.raises(ExceptionGroup) as raised:
            await serving.measure(job, cluster, worker, failures, "second_")
    assert raised.group_contains(RuntimeError, match="decode-0 exited with status -9")
    figures = job.results.read()[job.run]["mixed"]
    assert (figures["overtaken"], figures["preempted"], figures["resumed"]) == (3, 1, 1)
    assert "second_tokens_per_s" not in figures


@pytest.mark.parametrize(
    ("given", "expected"), [("auto", "auto,cublas-sm-target"), ("none", "cublas-sm-target")]
)
def test_the_variants_change_one_thing_each(job, monkeypatch, given, expected):
    started = []

    def add(cluster, command, **flags):
        started.append((command, flags["fast_paths"], cluster._env))
        raise InterruptedError

    monkeypatch.setattr(Cluster, "_start_scheduler", lambda *_: None)
    monkeypatch.setattr(Cluster, "__exit__", lambda cluster, *_: cluster.client.close())
    monkeypatch.setattr(Cluster, "add", add)
    for variant in (serving.split_with_sm_target, serving.split_with_connections):
        with pytest.raises(InterruptedError):
            variant(job._replace(fast_paths=given))
    connections = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    assert started == [("pair", expected, {}), ("pair", given, connections)]
