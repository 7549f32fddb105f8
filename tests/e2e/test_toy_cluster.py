"""A scheduler, toy workers and the client, as separate processes."""

import subprocess
import sys
from pathlib import Path

import pytest
from grpc import StatusCode

from baton.client import AsyncClient, BatonError, Client, EncoderSpan
from tests.support.cluster import Cluster, read_tokens, wait_until
from worker_runtime.toy import reference_answer

pytestmark = pytest.mark.xdist_group("toy")

TRANSPORTS = ("local", "grpc")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    env = {"PYTHONPROFILEIMPORTTIME": "1"}  # each part then logs every module that it imports
    with Cluster(folder, env=env, lending=False) as cluster:
        for transport in TRANSPORTS:
            for role in ("prefill", "decode"):
                flags = {"served_model_name": transport, "kv_transport": transport}
                cluster.add(role, f"{role}-{transport}", batch_tokens=50, **flags)
        # An urgent request needs a slot of `slots`, and KV of `kv`. A step takes long enough to
        # outweigh any delay of a busy machine, so that a count of steps is the scheduler's doing.
        for model, limit in {"slots": {"max_sequences": 3}, "kv": {"kv_tokens": 832}}.items():
            cluster.add("prefill", served_model_name=model)
            cluster.add("decode", served_model_name=model, toy_step_ms=40, **limit)
        cluster.wait_ready()
        yield cluster


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_answers_are_the_reference_answers(cluster, transport):
    requests = [
        ([(7 * i + length) % 256 for i in range(length)], {"temperature": length % 2, "seed": 3})
        for length in (1, 15, 16, 17, 49, 50, 51, 333, 1000)
    ]
    streams = [
        cluster.client.generate(prompt, model=transport, max_tokens=70, **options)
        for prompt, options in requests
    ]
    for stream, (prompt, options) in zip(streams, requests, strict=True):
        answer = stream.result()
        assert answer.token_ids == reference_answer(prompt, 70, **options)
        assert answer.usage.prompt_tokens == len(prompt)

    # The phases ran apart, so the KV did cross from one process to the other.
    prefill, decode = (cluster.client.steps(f"{r}-{transport}") for r in ("prefill", "decode"))
    assert not any(step.decodes for step in prefill)
    assert not any(step.chunk_tokens for step in decode)
    assert max(step.decodes for step in decode) > 1
    cluster.wait_idle(transport)


async def test_the_async_client_gets_text_and_encoder_spans_through(cluster):
    spans = [EncoderSpan(2, 20, b"picture")]
    async with AsyncClient(cluster.address) as client:
        options = {"model": "local", "max_tokens": 40, "ignore_eos": True}
        pieces = [piece async for piece in client.generate("héllo", **options)]
        seen = await client.generate([1] * 30, encoder_spans=spans, **options).result()
    expected = reference_answer("héllo", 40, ignore_eos=True)
    assert [token for piece in pieces for token in piece.token_ids] == expected
    text = bytes(token for token in expected if token < 256).decode(errors="replace")
    assert "".join(piece.text for piece in pieces) == text
    assert seen.token_ids == reference_answer([1] * 30, 40, ignore_eos=True, encoder_spans=spans)


@pytest.mark.parametrize("scarce", ["slots", "kv"])
def test_an_urgent_request_starts_within_a_few_steps_and_its_victim_is_unharmed(cluster, scarce):
    def send(name, **options):
        return cluster.client.generate(
            name * 200, model=scarce, request_id=name, ignore_eos=True, **options
        )

    # Three prompts of 200 tokens and their first grants leave no room in `kv` for a fourth.
    background = {name: send(name, priority=10, max_tokens=56) for name in "abc"}
    for stream in background.values():
        read_tokens(stream, 2)
    before = cluster.requests(scarce)
    urgent = send("u", priority=0, max_tokens=20)
    read_tokens(urgent, 2)  # the first comes from the prefill worker, and needs no victim
    after = cluster.requests(scarce)

    steps = max(after[name].output_tokens - before[name].output_tokens for name in background)
    assert steps - after["u"].output_tokens <= 10
    assert urgent.result().token_ids == reference_answer("u" * 200, 20, ignore_eos=True)
    answers = {name: stream.result() for name, stream in background.items()}
    assert sorted(answer.usage.preemptions for answer in answers.values()) == [0, 0, 1]
    for name, answer in answers.items():
        assert answer.token_ids == reference_answer(name * 200, 56, ignore_eos=True)
    cluster.wait_idle(scarce)


def test_a_small_credit_window_loses_nothing(cluster):
    with Client(cluster.address, credit_tokens=3) as client:
        answer = client.generate("slow", model="grpc", max_tokens=200, ignore_eos=True).result()
    assert answer.token_ids == reference_answer("slow", 200, ignore_eos=True)


def test_a_live_request_can_be_given_another_priority_and_cancelled_by_id(cluster):
    stream = cluster.client.generate("x", model="slots", tenant="t", ignore_eos=True)
    stream.accepted()
    cluster.client.set_priority(stream.request_id, -4, tenant="t")
    assert cluster.requests("slots")[stream.request_id].priority == -4
    cluster.client.cancel(stream.request_id, tenant="t")
    with pytest.raises(BatonError) as caught:
        stream.result()
    assert caught.value.code is StatusCode.CANCELLED
    cluster.wait_idle("slots")


def test_leaving_a_loop_early_frees_the_request(cluster):
    for _ in cluster.client.generate("x", model="slots", ignore_eos=True):
        assert len(cluster.requests("slots")) == 1
        break
    cluster.wait_idle("slots")


def test_no_part_of_a_toy_cluster_imports_torch(cluster):
    cluster.client.generate("x", model="local", max_tokens=5).result()
    for part in (cluster.scheduler, *cluster.workers.values()):
        imported = {line.rpartition("|")[2].strip() for line in part.log().splitlines()}
        assert "grpc" in imported
        assert not imported & {"torch", "triton", "transformers", "safetensors"}


@pytest.mark.slow
def test_answers_go_on_across_a_killed_and_a_stopped_scheduler(tmp_path):
    options = {"temperature": 1, "ignore_eos": True}
    with Cluster(tmp_path) as cluster:
        cluster.add_pair(toy_step_ms=10)
        cluster.wait_ready()
        streams = [cluster.client.generate(f"p{i}", max_tokens=300, **options) for i in range(4)]
        for end in (cluster.scheduler.kill, cluster.scheduler.stop):
            wait_until(lambda: cluster.serving() and cluster.state().running == 4)
            for stream in streams:
                stream.read()
            end()
            cluster.scheduler.start()
        for index, stream in enumerate(streams):
            answer = stream.result()
            expected = reference_answer(f"p{index}", 300, seed=stream.seed, **options)
            assert answer.token_ids == expected
            assert answer.text == bytes(t for t in expected if t < 256).decode(errors="replace")
            assert answer.usage.output_tokens == 300


@pytest.mark.slow
def test_the_example_runs(tmp_path):
    with Cluster(tmp_path, lending=False) as cluster:
        cluster.add_pair(max_sequences=2, toy_step_ms=20)
        script = Path(__file__).parents[2] / "examples" / "cut_in.py"
        output = subprocess.check_output([sys.executable, script, cluster.address], timeout=100)
    assert b"background: 96 tokens, preempted 1 times" in output
