from itertools import pairwise

import pytest

from tests.support.commands import baton, read_records, write_trace

SMALL = ("--kv-tokens", 2048, "--prefill", 1, "--decode", 1, "--think-s", 1)


@pytest.fixture
def session(tmp_path):
    turn = {"session_id": "a", "ttft_slo_ms": 5000, "tpot_slo_ms": 200}
    rows = [turn | {"timestamp": ms} for ms in (0, 8000, 20_000)]
    return write_trace(tmp_path / "session.jsonl", *rows)


def records(tmp_path, *flags):
    assert baton("simulate", *flags, "--records", tmp_path / "out").status == 0
    return read_records(tmp_path / "out")


def think_times_s(turns):
    return [b["arrival_s"] - a["finish_s"] for a, b in pairwise(turns)]


def test_timestamps_stand_unless_the_loop_is_closed(session, tmp_path):
    assert [r["arrival_s"] for r in records(tmp_path, "--trace", session)] == [0, 8, 20]
    closed = records(tmp_path, "--trace", session, "--closed-loop")
    assert think_times_s(closed) == pytest.approx([2, 6])
    faster = records(tmp_path, "--trace", session, "--closed-loop", "--speedup", 2)
    assert think_times_s(faster) == pytest.approx([1, 3])


def test_a_target_from_a_flag_does_not_shorten_a_think_time(tmp_path):
    rows = [{"session_id": 1, "timestamp": ms} for ms in (0, 3000)]
    flags = ("--trace", write_trace(tmp_path / "trace", *rows), "--ttft-slo-ms", 2000)
    assert think_times_s(records(tmp_path, *flags, "--closed-loop")) == pytest.approx([3])


def test_a_closed_loop_with_no_session_is_called_out(tmp_path):
    done = baton("simulate", "--trace", write_trace(tmp_path / "trace", {}), "--closed-loop")
    assert "No request has a session_id" in done.out


def test_a_trace_is_counted_from_its_warm_up_to_its_duration(session, tmp_path):
    flags = ("--trace", session, "--warm-up-s", 5, "--duration-s", 15)
    assert [record.get("warm_up") for record in records(tmp_path, *flags)] == [True, None]
    assert baton("simulate", *flags, "--json").json()["requests"] == 1


def test_a_warm_up_keeps_its_requests_at_every_rate_of_a_search(session):
    found = baton("simulate", "--trace", session, "--warm-up-s", 5, "--goodput", "--json").json()
    assert found["requests"] == 2 and found["warm_up_s"] < 1


def test_agents_in_a_closed_loop_go_on_until_the_duration(tmp_path):
    flags = (*SMALL, "--agents", 2, "--duration-s", 60)
    paced, closed = records(tmp_path, *flags), records(tmp_path, *flags, "--closed-loop")
    assert len(closed) > 1.5 * len(paced)
    assert 45 < max(record["arrival_s"] for record in closed) < 60
    assert [record["index"] for record in closed] == list(range(len(closed)))
    assert {record["outcome"] for record in closed} == {"finished"}
    assert all(("warm_up" in record) == (record["arrival_s"] < 24) for record in closed)


@pytest.mark.slow
def test_the_most_agents_pass_and_one_more_does_not(tmp_path):
    flags = ("simulate", *SMALL, "--host-gib", 0, "--duration-s", 20, "--ttft-slo-ms", 25, "--json")
    flags += ("--kv-tokens", 8192, "--agent-context-tokens", 2048)
    found = baton(*flags, "--most-agents", "--report", tmp_path / "page.html").json()
    most = found["most_agents"]
    assert found["agents"] == most > 1
    met = [baton(*flags, "--agents", agents).json()["attainment"] for agents in (most, most + 1)]
    assert found["attainment"] == met[0] >= 0.9 > met[1]
    assert "Attainment against agents" in (tmp_path / "page.html").read_text()


def test_targets_that_no_agent_meets_give_no_number():
    flags = (*SMALL, "--host-gib", 0, "--duration-s", 10, "--ttft-slo-ms", 1, "--most-agents")
    assert "Not even with 1 agent" in baton("simulate", *flags).out
    assert baton("simulate", *flags, "--json").json()["most_agents"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rate", 3], "generated agents take no --rate"),
        (["--requests", 3], "generated agents take no --requests"),
        (["--goodput"], "give --most-agents"),
        (["--warm-up-s", 1200], "less than the --duration-s of 1200"),
        (["--duration-s", 1e8], "must be at most 1,000,000"),
        (["--agent-context-tokens", 200_000], "allow 131,072; lower --agent-context-tokens"),
        (["--kv-tokens", 100], "need a context of 256 tokens"),
    ],
)
def test_a_mistake_about_agents_is_named(flags, message):
    done = baton("simulate", "--agents", 2, *flags)
    assert done.status and message in done.err


CROWDED = (*SMALL, "--agents", 6, "--duration-s", 30, "--closed-loop")


def tiers(*flags):
    found = baton("simulate", *flags, "--json").json()
    assert sum(tier["hit_tokens"] for tier in found["tiers"]) == found["cached_tokens"]
    return found, *found["tiers"]


def test_host_memory_keeps_the_sessions_that_the_devices_cannot(tmp_path):
    report = ("--report", tmp_path / "page.html", "--curve-runs", 0)
    found, device, host, _ = tiers(*CROWDED, "--host-gib", 1, *report)
    assert 0 < device["mean_tokens"] <= device["capacity_tokens"] == 2 * 2048
    assert 0 < host["mean_tokens"] <= host["capacity_tokens"] <= 2 * 8192
    assert host["hit_tokens"] > 0 and host["bytes_in"] > 0
    assert host["bytes_out"] >= host["hit_tokens"] * 128 * 1024 / 2
    page = (tmp_path / "page.html").read_text()
    assert "another worker" in page and "Later turns from cache" in page

    without, _, no_host, _ = tiers(*CROWDED, "--host-gib", 0)
    assert (no_host["hit_tokens"], no_host["capacity_tokens"], no_host["bytes_in"]) == (0, 0, 0)
    hit_rates = [each["sessions"]["later_turns_hit_rate"] for each in (found, without)]
    assert hit_rates[0] > hit_rates[1] + 0.1


def test_what_is_copied_in_the_warm_up_is_not_counted(tmp_path):
    turns = [
        {"timestamp": 3000 * n, "input_length": 1536, "session_id": s, "hash_ids": [s] * 3}
        for n, s in enumerate([1, 2, 3, 4] * 2)
    ]
    trace = write_trace(tmp_path / "trace.jsonl", *turns, {"timestamp": 900_000, "input_length": 9})
    _, _, host, _ = tiers(*SMALL, "--trace", trace)
    _, _, late, _ = tiers(*SMALL, "--trace", trace, "--warm-up-s", 899)
    assert host["bytes_in"] > 0 == late["bytes_in"] == late["bytes_out"] == late["hit_tokens"]


def test_an_agents_next_turn_finds_its_last_answer_in_the_cache(tmp_path):
    flags = ("--agents", 1, "--agent-context-tokens", 16_384, "--closed-loop", "--think-s", 0.1)
    turns = records(tmp_path, *flags, "--duration-s", 4, "--decode", 0)
    pairs = [pair for pair in pairwise(turns) if pair[0]["session_id"] == pair[1]["session_id"]]
    assert any(one["output_tokens"] > 32 for one, _ in pairs)
    for one, following in pairs:
        said = one["input_length"] + one["output_tokens"]
        assert said - 32 <= following["cached_tokens"] <= said


def test_a_report_on_agents_has_a_curve_around_their_number(tmp_path):
    flags = ("--agents", 4, "--duration-s", 3, "--report", tmp_path / "page", "--curve-runs", 2)
    done = baton("simulate", *SMALL, *flags, "--json")
    curve = [point["agents"] for point in done.json()["policies"][0]["curve"]]
    assert len(set(curve)) == done.err.count("of the worst class met") == 3 and 4 in curve
