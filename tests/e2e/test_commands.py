"""`generate`, `status`, `drain` and `demo`, as a user runs them."""

import json

import pytest

from baton_cli.local.machine import reserve_port
from tests.support.cluster import Cluster, run_baton
from worker_runtime.toy import reference_answer

pytestmark = pytest.mark.xdist_group("commands")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("commands")) as cluster:
        cluster.add("decode", mixed=True)
        cluster.add("decode", "spare", served_model_name="[bold]other")
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def baton(cluster):
    env = {"BATON_SCHEDULER": cluster.address, "BATON_MODEL": "toy"}
    return lambda *arguments, **options: run_baton(*arguments, env=env, **options)


def test_generate_streams_the_text_of_a_prompt_saved_on_windows(baton):
    done = baton("generate", "--max-tokens=30", input="one\r\ntwo".encode("utf-8-sig"))
    expected = bytes(token for token in reference_answer("one\ntwo", 30) if token < 256)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.decode() == expected.decode(errors="replace") + "\n"


def test_generate_prints_json(baton):
    flags = ["--max-tokens=9", "--temperature=1", "--seed=4", "--ignore-eos", "--priority=-1"]
    answer = json.loads(baton("generate", "h", "i", "--json", *flags).stdout)
    assert answer["token_ids"] == reference_answer("h i", 9, temperature=1, seed=4, ignore_eos=True)
    assert (answer["finish_reason"], answer["usage"]["prompt_tokens"]) == ("length", 3)


def test_generate_can_chat(baton, cluster):
    answer = json.loads(baton("generate", "hi", "--system=Be brief.", "--json").stdout)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    expected = cluster.client.generate(messages=messages, model="toy", max_tokens=256).result()
    assert answer["token_ids"] == expected.token_ids


def test_a_refusal_and_a_missing_scheduler_each_get_one_line(baton):
    address = f"127.0.0.1:{reserve_port('127.0.0.1', 0)}"
    for flag, start in [
        ("--top-p=7", "INVALID_ARGUMENT: sampling.top_p"),
        (f"--scheduler={address}", f"UNAVAILABLE: no scheduler answers at {address}"),
    ]:
        done = baton("generate", "hi", flag)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert done.stderr.startswith(f"baton: error: {start}")


def test_status_shows_workers_and_requests_with_their_names_as_text(baton, cluster):
    with cluster.client.generate("x", model="toy", tenant="[red]t[/]", ignore_eos=True) as stream:
        stream.read()
        lines = baton("status").stdout.splitlines()
        state = json.loads(baton("status", "--json").stdout)
    rows = [line.split() for line in lines]
    assert ["decode-0", "mixed", "healthy"] in [row[:3] for row in rows]
    assert [stream.request_id, "[red]t[/]", "0"] in [row[:3] for row in rows]
    assert any(line.startswith("[bold]other: ") for line in lines)
    (toy,) = (model for model in state["models"] if model["name"] == "toy")
    assert (toy["ready"], toy["requests"][0]["request_id"]) == (True, stream.request_id)


def test_drain_empties_a_worker_or_says_that_there_is_none(baton, cluster):
    assert baton("drain", "spare").stdout == "spare is drained\n"
    assert cluster.workers["spare"].wait() == 0
    assert baton("drain", "nobody").stderr.startswith("baton: error: NOT_FOUND")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--model=toy"], []])
def test_the_demo_shows_a_victim_that_is_unharmed(flags):
    done = run_baton("demo", *flags, timeout_s=170)
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    events = ["question of priority 0 arrives", "yields its slot", "tokens equal those"]
    places = [done.stdout.index(event) for event in events]
    assert places == sorted(places)
    assert flags or "Paris" in done.stdout
