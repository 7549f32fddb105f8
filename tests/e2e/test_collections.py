"""No process that relays tokens stops for a full collection because its live objects grew."""

import asyncio
import re
import signal
import subprocess
import sys

import pytest

from tests.support.cluster import Cluster, Part, as_flags, wait_until
from tests.support.fakes import mock_servers

# On SIGUSR1, it makes enough live objects for Python to want a full collection.
PROBE = """
import gc, signal, sys

def probe(*_):
    unfrozen, before = len(gc.get_objects()), gc.get_stats()[2]["collections"]
    live = [[] for _ in range(300_000)]
    full = gc.get_stats()[2]["collections"] - before
    print(f"full={full} unfrozen={unfrozen} frozen={gc.get_freeze_count()}", file=sys.stderr)

signal.signal(signal.SIGUSR1, probe)
"""
FIGURES = re.compile(r"full=(\d+) unfrozen=(\d+) frozen=(\d+)\n")


@pytest.fixture
def probed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PROBE)
    return {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}


def assert_never_pauses(part):
    part.process.send_signal(signal.SIGUSR1)
    full, unfrozen, frozen = map(int, wait_until(lambda: FIGURES.search(part.log())).groups())
    assert full == 0, part.name
    assert unfrozen < frozen / 4, f"{part.name} would walk what it imported"


def test_the_probe_does_make_plain_python_collect():
    script = f"{PROBE}\ngc.freeze()\ngc.set_threshold(2_000, 5)\nprobe()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert int(FIGURES.search(done.stderr)[1]) > 0


def test_a_worker_and_its_scheduler(tmp_path, probed):
    with Cluster(tmp_path, env=probed) as cluster:
        worker = cluster.add("decode")
        cluster.wait_ready()
        assert_never_pauses(worker)
        assert_never_pauses(cluster.scheduler)


@pytest.mark.slow
def test_a_pair_even_after_one_of_its_workers_has_left_and_a_gateway(tmp_path, probed):
    with Cluster(tmp_path, env=probed) as cluster:
        pair = cluster.add("pair", "gpu")
        wait_until(lambda: pair.log().count("joined") == 2)
        cluster.client.drain("gpu-decode-0")
        wait_until(lambda: "drained" in pair.log())
        assert_never_pauses(pair)
        assert_never_pauses(cluster.add_gateway())


@pytest.mark.slow
async def test_an_adapter(tmp_path, probed):
    async with mock_servers.Vllm() as server:
        with Cluster(tmp_path) as cluster:
            flags = as_flags(url=server.url, scheduler=cluster.address, tokenizer="none")
            adapter = Part("engine", ["engine", "--exit-with-stdin", *flags], tmp_path, probed)
            try:
                await asyncio.to_thread(
                    wait_until, lambda: "joined" in adapter.log() or adapter.process.poll()
                )
                assert adapter.process.poll() is None, adapter.log()
                await asyncio.to_thread(assert_never_pauses, adapter)
            finally:
                adapter.kill()


@pytest.mark.slow
def test_the_gateway_of_a_local_cluster(tmp_path, probed):
    flags = as_flags(model="toy", prefill=0, port=0, http_port=0)
    up = Part("up", ["up", *flags], tmp_path, probed)
    try:
        wait_until(lambda: "is ready" in up.log())
        assert_never_pauses(up)
    finally:
        up.stop()
