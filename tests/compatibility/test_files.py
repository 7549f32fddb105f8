"""What the release wrote still opens, and what it printed for programs is still there."""

import dataclasses
import json
import re

import pytest

from baton.profile import load_profile
from baton.workload.reading import read_trace
from tests.compatibility.release import importing, python
from tests.support.cluster import Cluster
from tests.support.commands import baton, read_records

pytestmark = pytest.mark.slow


def test_the_yaml_in_the_released_docs_is_accepted(release, tmp_path):
    for page in ("configuration.md", "scheduling.md"):
        texts = re.findall(r"```yaml\n(.*?)```", (release / "docs" / page).read_text(), re.S)
        assert texts
        for text in texts:
            (tmp_path / "baton.yaml").write_text(text)
            done = baton("simulate", "--config", tmp_path / "baton.yaml", "--requests=5", "--json")
            assert done.json()["finished"] == 5


def test_a_profile_that_the_release_saved_loads_whole(release, tmp_path):
    save = "import sys, baton.profile as p; p.save_profile(*p.BUILT_IN.values(), sys.argv[1])"
    python(release, "-c", save, tmp_path / "profile.json")
    saved = json.loads((tmp_path / "profile.json").read_text())
    del saved["version"]
    loaded = dataclasses.asdict(load_profile(tmp_path / "profile.json"))
    assert_within(saved, loaded)


def test_a_trace_that_the_release_recorded_reads_whole(release, tmp_path):
    path = tmp_path / "trace.jsonl"
    with Cluster(tmp_path, env=importing(release), record_trace=path) as cluster:
        cluster.add("decode", toy_step_ms=0)
        cluster.wait_ready()
        options = {"max_tokens": 4, "ignore_eos": True, "priority": 3, "tenant": "søk"}
        for tokens in (10, 600, 1100):
            cluster.client.generate("a" * tokens, ttft_slo_ms=9000, **options).result()
        assert cluster.scheduler.stop() == 0
    written, rows = read_records(path), read_trace(path)
    assert [row.input_length for row in rows] == [10, 600, 1100]
    for line, row in zip(written, rows, strict=True):
        arrival_ms = line.pop("timestamp") - read_records(path)[0]["timestamp"]
        assert row.arrival_s == pytest.approx(arrival_ms / 1e3, abs=1e-7)
        assert_within(line, row._asdict() | {"hash_ids": list(row.hash_ids)})


def test_records_and_figures_keep_their_keys(release, tmp_path):
    flags = ("simulate", "--requests=20", "--json", "--records")
    before = json.loads(python(release, "-m", "baton_cli", *flags, tmp_path / "before.jsonl"))
    after = baton(*flags, tmp_path / "after.jsonl").json()
    records = [read_records(tmp_path / f"{when}.jsonl") for when in ("before", "after")]
    assert {"classes.ttft_ms.p99", "simulated"} <= key_paths(before) <= key_paths(after)
    assert {"first_token_s"} <= key_paths(records[0]) <= key_paths(records[1])


def assert_within(old, new):
    for key, value in old.items():
        if isinstance(value, dict):
            assert_within(value, new[key])
        else:
            assert new[key] == value, key


def key_paths(value) -> set[str]:
    if isinstance(value, list):
        return set().union(*map(key_paths, value))
    if isinstance(value, dict):
        return {*value, *(f"{key}.{path}" for key in value for path in key_paths(value[key]))}
    return set()
