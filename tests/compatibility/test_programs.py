"""The release's programs, as real processes, work beside today's."""

import os
import re
import subprocess
import sys

import pytest

from tests.compatibility.release import ROOT, importing, python
from tests.support.cluster import Cluster, Part, as_flags, wait_until
from tests.support.collector import Collector
from tests.support.contest import contest, get
from worker_runtime.toy import reference_answer

pytestmark = pytest.mark.slow

BOTH_CLIENTS = """
import asyncio, sys, baton
from baton.client import AsyncClient, Client

async def main():
    async with AsyncClient(sys.argv[1]) as client:
        stream = client.generate("hello", max_tokens=8, ignore_eos=True)
        print(list((await stream.result()).token_ids))

with Client(sys.argv[1]) as client:
    print(list(client.generate("hello", max_tokens=8, ignore_eos=True).result().token_ids))
asyncio.run(main())
print(baton.__file__)
"""


def test_released_workers_clients_and_commands_work_with_todays_scheduler(release, tmp_path):
    with Cluster(tmp_path, lending=False) as cluster:
        for role in ("prefill", "decode"):
            flags = as_flags(model="toy", name=role, max_sequences=2, toy_step_ms=20)
            flags += as_flags(scheduler=cluster.address, exit_with_stdin=True)
            cluster.workers[role] = Part(role, [role, *flags], tmp_path, importing(release))
        cluster.wait_ready()
        *answers, source = python(release, "-c", BOTH_CLIENTS, cluster.address).splitlines()
        cut_in = python(release, release / "examples/cut_in.py", cluster.address)
        status = python(release, "-m", "baton_cli", "status", "--scheduler", cluster.address)

    assert source.startswith(str(release))
    assert answers == [str(reference_answer(list(b"hello"), 8, ignore_eos=True))] * 2
    assert "background: 96 tokens, preempted 1 times" in cut_in
    assert "prefill" in status


@pytest.mark.parametrize("sdk", ["released", "today's"])
def test_the_released_example_engine_serves_todays_scheduler(release, tmp_path, sdk):
    with Cluster(tmp_path) as cluster:
        env = os.environ | importing(release if sdk == "released" else ROOT)
        env["BATON_SCHEDULER"] = cluster.address
        with subprocess.Popen([sys.executable, release / "examples/engine.py"], env=env) as engine:
            try:
                wait_until(lambda: cluster.serving() and cluster.client.cluster().models)
                answer = cluster.client.generate("The baton ", max_tokens=10, temperature=0)
                assert answer.result().text == "goes from "
            finally:
                engine.kill()


def test_the_released_example_policy_and_client_run_on_todays_packages(release, tmp_path):
    installed = tmp_path / "least_work-0.1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: least-work\nVersion: 0.1.0\n")
    entry = "[baton.policies]\nleast-work = least_work:LeastWork\n"
    (installed / "entry_points.txt").write_text(entry)
    env = importing(ROOT, tmp_path, release / "examples/policy")
    with Cluster(tmp_path, env=env, lending=False, policy="least-work") as cluster:
        cluster.add_pair(max_sequences=2, toy_step_ms=20)
        cut_in = python(ROOT, release / "examples/cut_in.py", cluster.address)
    assert "background: 96 tokens, preempted 1 times" in cut_in


def observed(tree, folder) -> set[str]:
    """The routes that answer, and the metrics and spans that one preemption produces."""
    folder.mkdir()
    with Collector() as collector, contest(folder, collector.env | importing(tree)) as rig:
        victim, _ = rig.preempt()

        def both_workers_reported():
            names = [span.name for span in collector.spans.get(victim.trace, ())]
            return names.count("worker.attempt") == 2 and "POST /v1/completions" in names

        collector.wait_until(both_workers_reported)
        collector.wait_until(lambda: "baton.request" in span_names(collector, victim.trace))
        found = {f"span {s.service} {s.name}" for s in collector.spans[victim.trace]}
        for part, url in (("gateway", rig.url), ("scheduler", rig.cluster.http_url)):
            paths = ("/healthz", "/readyz", "/health", "/metrics", "/v1/models", "/v1/models/toy")
            found |= {f"route {part} {path}" for path in paths if get(url + path) is not None}
        for line in get(f"{rig.cluster.http_url}/metrics").decode().splitlines():
            if line.startswith("# TYPE"):
                found.add(line)
            elif not line.startswith("#"):
                name = re.split("[{ ]", line)[0]
                found |= {f"label {name} {label}" for label in re.findall(r'(\w+)="', line)}
    return found


def span_names(collector, trace_id):
    return {span.name for span in collector.spans[trace_id]}


def test_a_running_cluster_has_the_released_routes_metrics_and_spans(release, tmp_path):
    before = observed(release, tmp_path / "before")
    assert before >= {
        "route gateway /v1/models/toy",
        "# TYPE baton_ttft_seconds histogram",
        "label baton_requests_total tenant",
        "span baton-decode worker.swap_out",
    }
    assert before - observed(ROOT, tmp_path / "after") == set()
