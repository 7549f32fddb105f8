"""`baton engine` in front of a real llama-server, with SmolLM2. scripts/tools/llama.sh has both."""

import json

import openai
import pytest

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, Cluster, Part, as_flags, read_tokens, wait_until
from tests.support.llama_server import TOOLS, LlamaServer

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("llama"), pytest.mark.timeout(600)]

SLOTS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def server(folder):
    with LlamaServer(folder, model=TOOLS / "smollm2.gguf", parallel=SLOTS, ctx_size=512) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(folder, server):
    with Cluster(folder) as cluster:
        tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct"
        server.attach(cluster, served_model_name="smollm2", tokenizer=tokenizer)
        yield cluster


def test_an_urgent_request_cuts_in_and_the_victim_goes_on_where_it_stopped(cluster, server):
    long = {"max_tokens": 200, "temperature": 0}
    kept = cluster.client.generate("1, 2, 3, 4,", priority=9, request_id="kept", **long)
    victim = cluster.client.generate("A B C D E", priority=10, request_id="victim", **long)
    read_tokens(kept, 1)
    token_ids = read_tokens(victim, 2)
    assert [slot["is_processing"] for slot in server.ask("/slots")] == [True] * SLOTS

    urgent = cluster.client.generate("The capital of France is", max_tokens=1, temperature=0)

    assert urgent.result().text == " Paris"
    live = cluster.requests()
    assert {name: request.preemptions for name, request in live.items()} == {"kept": 0, "victim": 1}
    kept.cancel()
    token_ids += read_tokens(victim, live["victim"].output_tokens + 6 - len(token_ids))
    victim.cancel()
    assert token_ids == server.answer("A B C D E", len(token_ids))["tokens"]


def test_characters_of_several_tokens_keep_all_their_ids(cluster, server):
    answer = cluster.client.generate("🦜🦜🦜", max_tokens=7, temperature=0).result()
    assert answer.token_ids == server.answer("🦜🦜🦜", 7)["tokens"]
    assert answer.text.startswith("🦜") and answer.finish_reason == "length"


def test_logit_bias_applies_and_an_answer_may_end_inside_a_character(cluster, server):
    lead = server.ask("/tokenize", {"content": "🦜"})["tokens"][0]
    answer = cluster.client.generate("Hi", max_tokens=1, logit_bias={lead: 100}).result()
    assert (answer.token_ids, answer.text) == ([lead], "\ufffd")


def test_a_min_p_of_one_leaves_only_the_likeliest_token(cluster, server):
    answer = cluster.client.generate("1, 2, 3,", max_tokens=3, temperature=2, min_p=1).result()
    assert answer.token_ids == server.answer("1, 2, 3,", 3)["tokens"]


def test_cached_tokens_are_the_servers(cluster):
    first, again = (
        cluster.client.generate("Roses are red and", max_tokens=1).result() for _ in range(2)
    )
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (
        0,
        again.usage.prompt_tokens - 1,
    )


def test_a_seed_repeats_a_sampled_answer(cluster):
    options = {"max_tokens": 4, "temperature": 1.5, "top_k": 50, "presence_penalty": 1}
    first, again, other = (
        cluster.client.generate("Once", seed=seed, **options).result() for seed in (1, 1, 2)
    )
    assert first.token_ids == again.token_ids != other.token_ids


def test_response_format_passes_through_the_gateway(cluster, folder):
    port = reserve_port(HOST, 0)
    flags = as_flags(scheduler=cluster.address, http_port=port, exit_with_stdin=True)
    gateway = Part("gateway", ["gateway", *flags], folder)
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    request = {
        "model": "smollm2",
        "messages": [{"role": "system", "content": "JSON"}, {"role": "user", "content": "A city?"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": schema}},
        "temperature": 0,
        "max_tokens": 40,
    }
    try:
        wait_until(lambda: str(port) in gateway.log(), "the gateway")
        with openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="none") as client:
            whole = client.chat.completions.create(**request)
            chunks = list(client.chat.completions.create(**request, stream=True))
    finally:
        gateway.kill()
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    for text in (whole.choices[0].message.content, streamed):
        assert json.loads(text) in ({"city": "Paris"}, {"city": "Rome"})
    assert whole.timings["predicted_n"] == whole.usage.completion_tokens  # llama.cpp's own field


def test_an_answer_outlives_its_server(cluster, server):
    stream = cluster.client.generate("1, 2, 3,", max_tokens=200, temperature=0)
    token_ids = read_tokens(stream, 2)
    server.kill()
    wait_until(lambda: not cluster.state().workers, "the adapter to leave")
    (waiting,) = cluster.requests().values()
    server.start()
    token_ids += read_tokens(stream, waiting.output_tokens + 4 - len(token_ids))
    stream.cancel()
    assert token_ids == server.answer("1, 2, 3,", len(token_ids))["tokens"]
