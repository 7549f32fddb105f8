"""The alert rules and the dashboard, against a real Prometheus."""

import contextlib
import json
import math
import re
import string
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, Cluster, wait_until
from tests.support.contest import get

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
BIN = ROOT / "build/tools/prometheus/bin"
ALERTS = ROOT / "deploy/prometheus/alerts.yml"
CASES = Path(__file__).with_name("alert_cases.yml")
DOWN = "BatonSchedulerDown"


def promtool(*arguments, input=None):
    done = subprocess.run([BIN / "promtool", *arguments], input=input, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def rules():
    groups = yaml.safe_load(ALERTS.read_text())["groups"]
    return {r.get("alert") or r["record"]: r for group in groups for r in group["rules"]}


def queries():
    """An alert's own is empty while all is well, so its threshold is left off."""
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    drawn = [target["expr"] for panel in panels for target in panel["targets"]]
    watched = [re.sub(r" [<>] [\d.]+$", "", r["expr"]) for n, r in rules().items() if n != DOWN]
    chosen = {"cell": "baton", "model": "toy", "__rate_interval": "1m"}
    return watched + [string.Template(query).substitute(chosen) for query in drawn]


@contextlib.contextmanager
def prometheus(folder, target):
    """Yields a function that calls its API."""
    job = {"job_name": "baton", "static_configs": [{"targets": [target]}]}
    every = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = folder / "prometheus.yml"
    config.write_text(
        yaml.dump({"global": every, "rule_files": [str(ALERTS)], "scrape_configs": [job]})
    )
    address = f"{HOST}:{reserve_port(HOST, 0)}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"]
    process = subprocess.Popen([BIN / "prometheus", *flags, f"--web.listen-address={address}"])

    def api(path, **query):
        body = get(f"http://{address}/api/v1/{path}?{urlencode(query)}")
        assert body, f"Prometheus refused {path} {query}"
        return json.loads(body)["data"]

    try:
        wait_until(lambda: get(f"http://{address}/-/ready"), "Prometheus")
        yield api
    finally:
        process.kill()
        process.wait()


def test_promtool_accepts_the_rules_and_each_alert_fires_when_it_should():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", CASES)
    cases = [
        c for test in yaml.safe_load(CASES.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == {name for name, rule in rules().items() if "alert" in rule}


def test_every_query_of_the_dashboard_and_the_alerts_returns_data(tmp_path):
    with Cluster(tmp_path, lending=False) as cluster:
        cluster.add_pair(toy_step_ms=1)
        with prometheus(tmp_path, cluster.http_url.removeprefix("http://")) as api:

            def has_data(query):
                results = api("query", query=query)["result"]
                return any(math.isfinite(float(each["value"][1])) for each in results)

            cluster.wait_ready()
            wait_until(lambda: has_data("baton_ready"), "a scrape")
            # One request is enough, as its series were there at zero before it.
            cluster.client.generate(
                "Hello", max_tokens=8, ignore_eos=True, ttft_slo_ms=1e5
            ).result()
            for query in queries():
                wait_until(lambda query=query: has_data(query), query)
            assert api("label/model/values", **{"match[]": "baton_ready"}) == ["toy"]
            assert {r["health"] for g in api("rules")["groups"] for r in g["rules"]} == {"ok"}
            promtool("check", "metrics", input=get(f"{cluster.http_url}/metrics"))

            assert not has_data(rules()[DOWN]["expr"])
            cluster.scheduler.kill()
            wait_until(lambda: has_data(f'ALERTS{{alertname="{DOWN}"}}'), DOWN)
