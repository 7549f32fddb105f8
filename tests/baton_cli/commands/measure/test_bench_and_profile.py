"""The commands that drive a live cluster. They share one, since it takes seconds to start."""

import dataclasses
import json

import pytest

from baton.costs import StepCosts, StepShape
from baton.profile import BUILT_IN, load_profile, save_profile
from baton.workload.reading import read_trace
from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, Cluster, wait_until
from tests.support.commands import baton, read_records, write_trace

COSTS = StepCosts(memory_ms=8, memory_token_ms=0.1, decode_ms=1, context_token_ms=0.01)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def cluster(folder):
    save_profile(dataclasses.replace(BUILT_IN["h100-llama3-8b"], costs=COSTS), folder / "known")
    with Cluster(folder, record_trace=folder / "recorded.jsonl") as cluster:
        size = {"kv_tokens": 2048, "max_sequences": 4, "batch_tokens": 512}
        cluster.add_pair(profile=folder / "known", **size)
        cluster.wait_ready()
        yield cluster


def bench(cluster, *flags):
    return baton("bench", "--scheduler", cluster.address, *flags)


def test_requests_of_one_size_keep_to_their_concurrency(cluster, tmp_path):
    flags = ["--requests", 6, "--concurrency", 2, "--input-tokens", 40, "--output-tokens", 7]
    totals = bench(cluster, *flags, "--json", "--records", tmp_path / "out").json()
    assert (totals["simulated"], totals["input_tokens"], totals["output_tokens"]) == (
        False,
        240,
        42,
    )
    records = read_records(tmp_path / "out")
    in_flight = [
        sum(o["arrival_s"] <= r["arrival_s"] < o["finish_s"] for o in records) for r in records
    ]
    assert max(in_flight) == 2


def test_a_run_hits_the_cache_of_another_only_with_the_same_seed(cluster):
    def cached(*flags):
        size = ["--requests", 1, "--input-tokens", 65, "--output-tokens", 1]
        return bench(cluster, *size, "--json", *flags).json()["cached_tokens"]

    assert [cached(), cached(), cached("--seed", 7), cached("--seed", 7)] == [0, 0, 0, 64]


def test_a_trace_is_sent_on_time_and_its_recording_reads_back(cluster, folder, tmp_path):
    own = {"tenant": "replayed", "input_length": 600, "priority": 3, "ttft_slo_ms": 60_000}
    trace = write_trace(
        tmp_path / "trace.jsonl",
        own | {"timestamp": 300, "hash_ids": [1, 3], "output_length": 30, "max_tokens": 4},
        own | {"timestamp": 0, "hash_ids": [1, 2], "output_length": 9},
    )
    files = ["--records", tmp_path / "out", "--report", tmp_path / "page.html"]
    assert bench(cluster, "--trace", trace, *files).out.startswith("Live run")
    later, earlier = read_records(tmp_path / "out")
    assert (later["output_tokens"], earlier["output_tokens"]) == (4, 9)
    assert later["arrival_s"] == pytest.approx(0.3, abs=0.01)
    assert later["first_token_s"] > later["arrival_s"]
    page = (tmp_path / "page.html").read_text()
    assert "measured live" in page and "decode-0" in page

    recorded = folder / "recorded.jsonl"
    wait_until(lambda: recorded.read_text().count("replayed") == 2, "the recording")
    one, other = (row for row in read_trace(recorded) if row.tenant == "replayed")
    assert {one.output_length, other.output_length} == {4, 9}
    assert (one.input_length, one.priority, one.ttft_slo_ms) == (600, 3, 60_000)
    assert [a == b for a, b in zip(one.hash_ids, other.hash_ids, strict=True)] == [True, False]


def test_a_closed_loop_outlives_a_failed_turn_and_is_recorded(cluster, folder, tmp_path):
    turn = {"tenant": "looped", "session_id": "søk", "think_ms": 50}
    rows = [turn, turn | {"input_length": 3000}, turn | {"ends_session": True}]
    rows.append({"tenant": "looped", "session_id": "too long\n" * 99})
    flags = ("--trace", write_trace(tmp_path / "trace.jsonl", *rows), "--closed-loop")
    assert bench(cluster, *flags, "--records", tmp_path / "out").status == 1
    first, failed, last, other = read_records(tmp_path / "out")
    assert [r["outcome"] == "finished" for r in (first, failed, last, other)] == [1, 0, 1, 1]
    assert failed["arrival_s"] > first["finish_s"] + 0.045
    assert last["arrival_s"] > failed["finish_s"] + 0.045

    recorded = folder / "recorded.jsonl"
    wait_until(lambda: recorded.read_text().count("looped") == 3, "the recording")
    one, two = (row for row in read_trace(recorded) if row.session_id == "søk")
    assert (one.ends_session, one.think_ms, two.ends_session) == (False, None, True)
    assert 90 < two.think_ms < (two.arrival_s - one.arrival_s) * 1e3


def test_generated_agents_are_sized_to_the_cluster(cluster, tmp_path):
    flags = ("--agents", 2, "--closed-loop", "--duration-s", 1, "--think-s", 0.01, "--json")
    found = bench(cluster, *flags, "--records", tmp_path / "out").json()
    assert "2 generated agents with a context of 2,048" in found["setup"]["Workload"]
    assert len({record["session_id"] for record in read_records(tmp_path / "out")}) >= 2


def test_the_tiers_of_a_live_run_add_up_to_what_its_requests_found(cluster, tmp_path):
    turn = {"session_id": "tiers", "input_length": 600, "hash_ids": [1, 2], "think_ms": 0}
    trace = write_trace(tmp_path / "trace.jsonl", turn, turn)
    found = bench(cluster, "--trace", trace, "--closed-loop", "--json").json()
    assert sum(tier["hit_tokens"] for tier in found["tiers"]) == found["cached_tokens"] == 592
    assert sum(tier["hit_rate"] for tier in found["tiers"]) == pytest.approx(592 / 1200)
    assert found["tiers"][0]["capacity_tokens"] == 2 * 2048


def test_failures_are_counted_and_named(cluster, tmp_path):
    rows = [{}, {"input_length": 3000}, {"input_length": 2_000_000_000}]
    done = bench(cluster, "--trace", write_trace(tmp_path / "trace.jsonl", *rows), "--json")
    assert done.status == 1
    assert json.loads(done.out)["finished"] == 1
    assert "2 of 3 requests did not finish" in done.err
    assert "--kv-tokens" in done.err and "the model's context" in done.err


def test_a_request_that_takes_too_long_is_ended(cluster):
    done = bench(cluster, "--requests", 1, "--output-tokens", 1500, "--timeout-s", 0.1)
    assert done.status == 1 and "1 request ended as deadline_exceeded" in done.out
    cluster.wait_idle()


def test_a_wrong_name_is_refused_with_the_right_ones(cluster, tmp_path):
    assert "no worker serves 'gpt'; there is toy" in bench(cluster, "--model", "gpt").err
    flags = ["--scheduler", cluster.address, "--output", tmp_path / "out", "--worker", "gpu"]
    assert "--worker must be one of decode-0, prefill-0" in baton("profile", *flags).err


def test_a_missing_scheduler_is_an_error():
    done = baton("bench", "--scheduler", f"{HOST}:{reserve_port(HOST, 0)}")
    assert done.status == 1 and "no scheduler answers" in done.err


def test_profile_recovers_what_toy_workers_were_given(cluster, tmp_path):
    path = tmp_path / "fitted.json"
    fit = baton("profile", "--scheduler", cluster.address, "--output", path, "--json").json()
    fitted = load_profile(path)
    assert (fitted.context_tokens, fit["kv_tokens"]) == (32_768, 2048)
    for shape in (StepShape(1, 50), StepShape(4, 600), StepShape().with_chunk(0, 500)):
        assert fitted.costs.step_ms(shape) == pytest.approx(COSTS.step_ms(shape), rel=0.25)
    trace = write_trace(tmp_path / "trace.jsonl", {"input_length": 500})
    simulated = baton("simulate", "--trace", trace, "--profile", path, "--json").json()
    overhead_ms = fitted.overheads.request_ms + 500 * fitted.overheads.prompt_token_ms
    assert any(dataclasses.astuple(fitted.overheads))
    assert simulated["ttft_ms"]["p50"] == pytest.approx(
        fitted.costs.step_ms(StepShape().with_chunk(0, 500)) + 4 * fitted.message_ms + overhead_ms,
        abs=0.1,
    )
