"""`baton engine` in front of a real llama-server, with SmolLM2. scripts/tools/llama.sh has both."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.cluster import Cluster, read_tokens, wait_until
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


@pytest.fixture(scope="module")
def sdk(cluster):
    url = f"{cluster.add_gateway().url}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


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


def test_cached_tokens_are_the_servers(cluster, server):
    usages = []
    for _ in range(2):
        usages.append(cluster.client.generate("Roses are red and", max_tokens=1).result().usage)
        wait_until(lambda: not any(slot["is_processing"] for slot in server.ask("/slots")))
    assert [each.cached_tokens for each in usages] == [0, usages[0].prompt_tokens - 1]


def test_a_seed_repeats_a_sampled_answer(cluster):
    options = {"max_tokens": 4, "temperature": 1.5, "top_k": 50, "presence_penalty": 1}
    first, again, other = (
        cluster.client.generate("Once", seed=seed, **options).result() for seed in (1, 1, 2)
    )
    assert first.token_ids == again.token_ids != other.token_ids


def test_response_format_passes_through_the_gateway(sdk):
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
    whole = sdk.chat.completions.create(**request)
    chunks = list(sdk.chat.completions.create(**request, stream=True))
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


@contextlib.contextmanager
def pinned_streams(cluster, sdk, **scheduler_flags):
    """As many long streams as there are slots, on a scheduler that has seen no other priority."""
    cluster.replace_scheduler(**scheduler_flags)
    cluster.wait_ready()
    wait_until(lambda: _lists_models(sdk), "the gateway to find the scheduler")
    schema = {"type": "array", "items": {"const": 1}, "minItems": 100}

    def stream():
        with contextlib.suppress(openai.APIError):  # it is cancelled
            chunks = sdk.chat.completions.create(
                model="smollm2",
                messages=[{"role": "system", "content": "JSON"}, {"role": "user", "content": "1"}],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": schema},
                },
                max_tokens=150,
                stream=True,
                extra_body={"priority": 10},
            )
            list(chunks)

    with ThreadPoolExecutor(SLOTS) as pool:
        streams = [pool.submit(stream) for _ in range(SLOTS)]
        try:
            wait_until(lambda: len(cluster.requests()) == SLOTS, "the streams")
            yield
        finally:
            for request_id in cluster.requests():
                cluster.client.cancel(request_id)
        for each in streams:
            each.result()


def _lists_models(sdk):
    with contextlib.suppress(openai.APIError):
        return sdk.models.list().data


def writing(cluster):
    return [request for request in cluster.requests().values() if request.output_tokens]


def test_a_declared_urgent_class_starts_at_once_beside_pinned_streams(cluster, sdk, tmp_path):
    (config := tmp_path / "baton.yaml").write_text("priorities: {0: {}}")
    with pinned_streams(cluster, sdk, config=config):
        (before,) = wait_until(lambda: writing(cluster), "a pinned stream")
        urgent = cluster.client.generate("The capital of France is", max_tokens=1, temperature=0)
        assert urgent.result().text == " Paris"
        state, (after,) = cluster.state(), writing(cluster)
    assert (state.workers[0].pinned_sequences, state.waiting, state.preemptions) == (1, 1, 0)
    assert after.request_id == before.request_id


def test_with_one_priority_in_use_and_none_declared_no_room_is_held_back(cluster, sdk):
    with pinned_streams(cluster, sdk):
        wait_until(lambda: len(writing(cluster)) == SLOTS, "every slot to have a pinned stream")
        assert cluster.state().workers[0].pinned_sequences == SLOTS
