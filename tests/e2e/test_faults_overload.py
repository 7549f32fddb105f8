"""A real scheduler meets too much work, and a worker that breaks the protocol."""

import asyncio

import grpc
import pytest
from grpc import StatusCode

from baton.client import BatonError
from tests.support.cluster import Cluster, read_tokens, wait_until
from tests.support.fakes.echo_worker import EchoWorker, hello
from worker_runtime.toy import reference_answer

pytestmark = pytest.mark.xdist_group("overload")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overload")
    with Cluster(folder, lending=False, max_waiting_requests=2) as cluster:
        cluster.add_pair(max_sequences=1, toy_step_ms=20)
        cluster.wait_ready()
        yield cluster


def take_the_only_slot(cluster):
    stream = cluster.client.generate("first", priority=-1, ignore_eos=True)
    return stream, read_tokens(stream, 2)


def send(cluster, prompt, priority=0):
    stream = cluster.client.generate(prompt, priority=priority, max_tokens=4)
    stream.accepted()
    return stream


def refusal(action):
    with pytest.raises(BatonError) as caught:
        action()
    return caught.value


def test_a_full_queue_refuses_its_least_urgent_request_with_a_hint(cluster):
    blocker, _ = take_the_only_slot(cluster)
    with blocker:
        least, middle = send(cluster, "least", 9), send(cluster, "middle", 5)
        newcomer = refusal(lambda: send(cluster, "as little", 9))
        urgent = send(cluster, "urgent", 0)
        displaced = refusal(least.result)
    for error in (newcomer, displaced):
        assert (error.code, error.retry_after_s) == (StatusCode.RESOURCE_EXHAUSTED, 1)
        assert "--max-waiting-requests is 2" in error.message
    assert "a more urgent request took its place" in displaced.message
    assert urgent.result().token_ids == reference_answer("urgent", 4)
    assert middle.result().token_ids == reference_answer("middle", 4)
    cluster.wait_idle()


@pytest.mark.parametrize("prompt", [[7] * 10**6, "x" * 10**6], ids=["token_ids", "text"])
def test_only_the_model_s_context_refuses_a_prompt_of_a_million_tokens(cluster, prompt):
    error = refusal(lambda: send(cluster, prompt))
    assert error.code is StatusCode.INVALID_ARGUMENT
    assert "the model's context" in error.message
    assert "32768" in error.message


async def test_a_misbehaving_worker_is_told_why_it_is_cut_off_and_harms_no_answer(cluster):
    running, token_ids = take_the_only_slot(cluster)
    with running:
        waiting = send(cluster, "second")
        async with grpc.aio.insecure_channel(cluster.address) as channel:
            bad = EchoWorker(channel, hello("bad", model="toy"), steps=0)
            (place,) = await asyncio.to_thread(wait_until, lambda: bad.places)
            bad.send(report={"attempts": [place.attempt], "token_ids": [1]})
            code, details = await bad.status()
        token_ids += read_tokens(running, 5)
    assert code is StatusCode.INVALID_ARGUMENT
    assert details == f"attempt {place.attempt} has a token before its last chunk"
    assert f"worker bad left: {details}" in cluster.scheduler.log()
    assert token_ids == reference_answer("first", len(token_ids), ignore_eos=True)
    assert waiting.result().token_ids == reference_answer("second", 4)
    cluster.wait_idle()


@pytest.mark.slow
def test_the_queue_timeout_ends_a_request_that_cannot_start_and_spares_one_that_has(tmp_path):
    with Cluster(tmp_path, lending=False, queue_timeout_s=3) as cluster:
        cluster.add_pair(max_sequences=1, toy_step_ms=20)
        cluster.wait_ready()
        older, _ = take_the_only_slot(cluster)
        error = refusal(send(cluster, "second").result)
        assert list(cluster.requests()) == [older.request_id]
    assert error.code is StatusCode.DEADLINE_EXCEEDED
    assert "--queue-timeout-s of 3" in error.message
