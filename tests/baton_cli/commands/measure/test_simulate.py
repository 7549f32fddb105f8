import pytest

from baton_cli.runs import experiment
from tests.support.commands import baton, read_records, write_trace

PROMPT_S = 0.049  # the profile's time for 2,048 tokens


@pytest.fixture
def steady(tmp_path):
    rows = [{"timestamp": 1000 * n, "input_length": 2048, "output_length": 2} for n in range(30)]
    return write_trace(tmp_path / "steady.jsonl", *rows)


def test_records_follow_the_order_of_the_file(tmp_path):
    trace = write_trace(
        tmp_path / "trace.jsonl",
        {"timestamp": 6000, "input_length": 2048, "hash_ids": [1, 2, 3, 4], "max_tokens": 3},
        {"timestamp": 5000, "input_length": 2048, "hash_ids": [1, 2, 7, 8]},
    )
    done = baton("simulate", "--trace", trace, "--records", tmp_path / "out", "--check")
    later, earlier = read_records(tmp_path / "out")
    assert done.out.startswith("Simulated run")
    assert earlier == {
        "index": 1,
        "outcome": "finished",
        "arrival_s": 0,
        "first_token_s": pytest.approx(PROMPT_S, abs=0.003),
        "finish_s": pytest.approx(PROMPT_S + 4 * 0.0066, abs=0.015),
        "output_tokens": 5,
        "cached_tokens": 0,
        "preemptions": 0,
        "host_tokens": 0,
        "pulled_tokens": 0,
    }
    assert (later["index"], later["arrival_s"], later["output_tokens"]) == (0, 1, 3)
    assert later["cached_tokens"] == 1024


def test_an_index_is_a_place_in_the_file_even_after_a_skip(steady, tmp_path):
    baton("simulate", "--trace", steady, "--skip", 7, "--limit", 2, "--records", tmp_path / "out")
    assert [(r["index"], r["arrival_s"]) for r in read_records(tmp_path / "out")] == [
        (7, 0),
        (8, 1),
    ]


def test_a_failed_row_is_counted_and_keeps_its_index(tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", {}, {"output_length": 0}, {})
    done = baton("simulate", "--trace", trace, "--records", tmp_path / "out", "--json")
    assert (done.json()["finished"], done.json()["skipped_rows"]) == (2, 1)
    assert [record["index"] for record in read_records(tmp_path / "out")] == [0, 2]
    assert "Skipped 1 of 3 rows" in done.err


@pytest.mark.parametrize(("flags", "cached"), [((), 64), (("--hash-block-tokens", 32), 128)])
def test_only_the_blocks_that_are_shared_are_cached(tmp_path, flags, cached):
    rows = [
        {"timestamp": n, "input_length": 2048, "hash_ids": [0, 1, 2, 3, *range(n, n + 124)]}
        for n in (1000, 2000)
    ]
    trace = write_trace(tmp_path / "trace.jsonl", *rows)
    assert baton("simulate", "--trace", trace, "--json", *flags).json()["cached_tokens"] == cached


def test_a_request_that_can_never_fit_is_called_out(tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", {}, {"input_length": 5000})
    done = baton("simulate", "--trace", trace, "--kv-tokens", 4096)
    assert "1 request ended as too_large. The first has index 1" in done.out
    assert "--kv-tokens" in done.out


def test_a_generated_workload_has_three_classes_and_follows_its_seed():
    first, again, other = (
        baton("simulate", "--requests", 24, "--max-tokens", 5, "--seed", seed, "--json").json()
        for seed in (3, 3, 4)
    )
    assert first == again
    assert first["input_tokens"] != other["input_tokens"]
    assert (first["simulated"], first["finished"]) == (True, 24)
    assert [group["priority"] for group in first["classes"]] == [0, 10, 20]


def test_only_a_report_costs_extra_runs(steady, tmp_path, monkeypatch):
    runs, play = [], experiment.play
    monkeypatch.setattr(experiment, "play", lambda *given: runs.append(1) or play(*given))
    baton("simulate", "--trace", steady)
    assert len(runs) == 1
    baton("simulate", "--trace", steady, "--report", tmp_path / "page.html", "--curve-runs", 3)
    assert len(runs) == 1 + 4
    page = (tmp_path / "page.html").read_text()
    assert "p90 TTFT" in page and "decode-1" in page


def test_goodput_is_where_a_priority_begins_to_miss_its_targets(steady, tmp_path):
    config = tmp_path / "baton.yaml"
    config.write_text("priorities: {0: {ttft_slo_ms: 60}}\nprefill: 1\ndecode: 1\nlending: no\n")

    def run(*flags):
        return baton("simulate", "--trace", steady, "--config", config, "--json", *flags).json()

    goodput = run("--goodput")["goodput_per_s"]
    assert 0.95 / PROMPT_S < goodput < 1.25 / PROMPT_S
    assert run("--rate", goodput)["attainment"] >= 0.9 > run("--rate", goodput * 1.05)["attainment"]


LOOSE = ("--ttft-slo-ms", 60_000, "--prefill", 1, "--decode", 1, "--no-lending")


def test_loose_targets_give_no_goodput_beyond_what_the_cluster_keeps_up(steady):
    found = baton("simulate", "--trace", steady, *LOOSE, "--goodput", "--json").json()
    assert found["goodput_per_s"] == pytest.approx(1 / PROMPT_S, rel=0.03)


def test_a_rate_that_the_cluster_cannot_keep_up_is_not_plotted_as_met(steady, tmp_path):
    flags = ("--rate", 100, "--report", tmp_path / "page.html", "--json")
    done = baton("simulate", "--trace", steady, *LOOSE, *flags)
    met = {p["rate_per_s"]: p["attainment"] for p in done.json()["policies"][0]["curve"]}
    assert met == {rate: float(rate < 1 / PROMPT_S) for rate in met}
    assert (len(met), set(met.values())) == (6, {0, 1})
    for text in (done.err, (tmp_path / "page.html").read_text()):
        assert "cannot keep up 100 requests a second" in text


def test_loose_targets_do_not_make_too_few_gpus_enough(steady):
    flags = ("--rate", 2.6 / PROMPT_S, "--fewest-gpus")
    assert "4 GPUs, 3 prefill" in baton("simulate", "--trace", steady, *LOOSE, *flags).out


@pytest.mark.parametrize("target_ms", ["1e308", "1e-320"])
def test_an_absurd_target_still_gives_a_report(steady, tmp_path, target_ms):
    flags = ("--ttft-slo-ms", target_ms, "--report", tmp_path / "page.html", "--curve-runs", 0)
    assert baton("simulate", "--trace", steady, *flags).status == 0
    assert "Latency by class" in (tmp_path / "page.html").read_text()


def test_a_queue_that_grows_behind_a_quota_is_overload(tmp_path):
    rows = [{"timestamp": 100 * n, "output_length": 50, "max_tokens": 50} for n in range(12)]
    trace = write_trace(tmp_path / "trace.jsonl", *(row | {"tenant": "a"} for row in rows))
    (tmp_path / "baton.yaml").write_text("tenants: {a: {kv_quota_tokens: 200}}")
    flags = ("simulate", "--trace", trace, "--json")
    assert baton(*flags).json()["overload"] == ""
    assert "still queued" in baton(*flags, "--config", tmp_path / "baton.yaml").json()["overload"]


def test_the_fewest_gpus_keep_up_with_the_prompts(steady):
    flags = ["--rate", 2.6 / PROMPT_S, "--ttft-slo-ms", 70, "--no-lending", "--fewest-gpus"]
    found = baton("simulate", "--trace", steady, *flags)
    assert "It takes 4 GPUs, 3 prefill and 1 decode" in found.out
    short = baton("simulate", "--trace", steady, *flags, "--max-gpus", 3)
    assert "Even 3 GPUs (--max-gpus) are too few" in short.out


def test_policies_are_compared_on_the_same_requests(tmp_path):
    trace = write_trace(tmp_path / "trace.jsonl", *[{"input_length": 8000}] * 4, *[{}] * 9)
    flags = ["--prefill", 1, "--decode", 1, "--no-lending", "--policy", "fcfs", "--compare", "sjf"]
    fcfs, sjf = baton("simulate", "--trace", trace, *flags, "--json").json()["policies"]
    assert (fcfs["policy"], sjf["policy"]) == ("fcfs", "sjf")
    assert sjf["summary"]["ttft_ms"]["p50"] < fcfs["summary"]["ttft_ms"]["p50"] / 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--records", "steady.jsonl"], "--records would overwrite the file of --trace"),
        (["--report", "link"], "--report would overwrite the file of --trace"),
        (["--records", "a", "--report", "./a"], "--report would overwrite the file of --records"),
        (["--report", "nowhere/page.html"], "there is no folder 'nowhere'"),
        (["--records", "."], "it is a folder"),
        (["--goodput"], "a search needs targets"),
        (["--compare", "sjf,nope"], "--compare must be one of"),
        (["--rate", 1, "--speedup", 2], "not both"),
        (["--agents", 2], "generated agents take no --trace"),
        (["--most-agents"], "generated agents take no --trace"),
        (["--goodput", "--most-agents"], "give only one of"),
        (["--goodput", "--closed-loop"], "give --most-agents"),
        (["--warm-up-s", 40], "nothing arrives after 29 s"),
        (["--warm-up-s", 9, "--duration-s", 9], "must be less than the --duration-s of 9"),
        (["--skip", 30], "it has only 30 requests"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(steady, monkeypatch, flags, message):
    monkeypatch.chdir(steady.parent)
    monkeypatch.delattr(experiment, "play")
    (steady.parent / "link").symlink_to(steady)
    before = steady.read_text()
    done = baton("simulate", "--trace", steady, *flags)
    assert done.status and message in done.err
    assert steady.read_text() == before


def test_a_narrow_terminal_gets_whole_figures_and_no_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    row = {"tenant": "[red]\x1b[2J", "ttft_slo_ms": 30_000, "tpot_slo_ms": 150}
    out = baton("simulate", "--trace", write_trace(tmp_path / "trace.jsonl", row)).out
    assert out.count("priority 0, [red]\ufffd[2J") > 1
    assert "30,000 / 150" in out
