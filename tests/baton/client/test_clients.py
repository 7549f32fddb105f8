"""Both clients, over real gRPC, against a scheduler that the test plays."""

import asyncio
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from grpc import StatusCode

from baton.client import AsyncClient, BatonError, Client, Passthrough, Piece, Reply, Usage
from baton.net.channels import MAX_MESSAGE_BYTES
from baton.v1 import common_pb2
from baton.v1 import scheduler_pb2 as pb
from tests.support.fakes.scripted_scheduler import ScriptedScheduler

pytestmark = pytest.mark.timeout(30)


async def call(method, *args, **kwargs):
    if inspect.iscoroutinefunction(method):
        return await method(*args, **kwargs)
    return await asyncio.to_thread(method, *args, **kwargs)


async def failure(method, *args, **kwargs):
    with pytest.raises(BatonError) as caught:
        await call(method, *args, **kwargs)
    return caught.value


@pytest.fixture
async def scheduler():
    scheduler = ScriptedScheduler()
    await scheduler.start()
    yield scheduler
    await scheduler.stop()


@pytest.fixture(params=[AsyncClient, Client])
async def connect(request, scheduler):
    clients = []

    def connect(**options):
        clients.append(request.param(scheduler.address, **options))
        return clients[-1]

    yield connect
    for client in clients:
        await call(client.close)


async def test_requests_share_one_call_and_each_gets_its_own_part_of_a_message(connect, scheduler):
    client = connect(api_key="k1")
    one, two = client.generate("a", seed=5, request_id="one"), client.generate([1, 2])
    first, second = await scheduler.accept(), await scheduler.accept()
    scheduler.send(
        handles=[second.handle, first.handle],
        token_counts=[1, 2],
        token_ids=[7, 8, 9],
        texts=["x", "yz"],
    )
    assert await call(one.read) == Piece([8, 9], "yz")
    scheduler.emit(first, [], "!")
    usage = pb.Usage(prompt_tokens=1, output_tokens=2, cached_tokens=3, preemptions=4)
    scheduler.end(first, finish_reason=pb.FINISH_REASON_LENGTH, usage=usage)
    answer = await call(one.result)

    assert (answer.token_ids, answer.text, answer.finish_reason) == ([8, 9], "yz!", "length")
    assert (answer.request_id, answer.seed, answer.trace_id) == ("one", 5, "ab" * 16)
    assert answer.usage == Usage(1, 2, 3, 4)
    assert await call(one.read) is None
    assert await call(two.read) == Piece([7], "x")
    assert (scheduler.calls, scheduler.metadata["authorization"]) == (1, "Bearer k1")


async def test_credit_returns_as_the_reader_reads_and_not_as_tokens_arrive(connect, scheduler):
    client = connect(credit_tokens=8)
    stream = client.generate("a")
    start = await scheduler.accept()
    scheduler.emit(start, [1] * 8, "")
    for _ in range(2):  # two round trips, behind those tokens
        marker = client.generate("b")
        await scheduler.accept()
        await call(marker.accepted)
    assert start.credit_tokens == 8
    assert scheduler.credits.empty()
    await call(stream.read)
    assert await scheduler.credits.get() == pb.Credit(handle=start.handle, tokens=8)


async def test_each_token_has_its_logprobs_across_a_resume(connect, scheduler):
    def emit(start, token_id):
        chosen = {"token_id": token_id, "logprob": -0.5, "piece": b"\xc3"}
        extra = pb.Extra(handle=start.handle, logprobs=[{"chosen": chosen, "top": [chosen]}])
        scheduler.emit(start, [token_id], "", extras=[extra])

    stream = connect().generate("a", logprobs=1)
    emit(await scheduler.accept(), 1)
    assert (await call(stream.read)).logprobs == [((1, -0.5, b"\xc3"), [(1, -0.5, b"\xc3")])]
    scheduler.abort(StatusCode.UNAVAILABLE, "stopping")
    emit(start := await scheduler.accept(), 2)
    assert [each.chosen.token_id for each in (await call(stream.read)).logprobs] == [2]
    scheduler.end(start)
    assert [each.chosen.token_id for each in (await call(stream.result)).logprobs] == [1, 2]


async def test_a_reply_comes_in_pieces_that_each_earn_a_credit(connect, scheduler):
    sent = Passthrough("/v1/completions", b"{}", 7)
    stream = connect(credit_tokens=2).generate(passthrough=sent)
    start = await scheduler.accept()
    assert start.request.passthrough == common_pb2.Passthrough(**sent._asdict())
    scheduler.reply(start, b"one ", status=418, content_type="text/plain")
    assert (await call(stream.read)).reply == Reply(418, "text/plain", b"one ")
    assert await scheduler.credits.get() == pb.Credit(handle=start.handle, tokens=1)
    scheduler.reply(start, b"two")
    assert (await call(stream.read)).reply == Reply(418, "text/plain", b"two")
    scheduler.end(start)
    assert (await call(stream.result)).reply == Reply(418, "text/plain", b"one two")


async def test_a_passthrough_is_sent_again_only_until_it_has_output(connect, scheduler):
    stream = connect().generate(passthrough=Passthrough("/v1/completions", b"{}"))
    await scheduler.accept()
    scheduler.abort(StatusCode.UNAVAILABLE, "stopping")
    scheduler.reply(await scheduler.accept(), b"half", status=200)
    scheduler.abort(StatusCode.UNAVAILABLE, "stopping")
    assert (await call(stream.read)).reply.data == b"half"
    error = await failure(stream.read)
    assert (error.code, "cannot be resumed" in error.message) == (StatusCode.ABORTED, True)


async def test_models_are_listed_with_the_key_that_is_given(connect, scheduler):
    scheduler.offers = [pb.ModelOffer(name="m", chat=True)]
    client = connect(api_key="own")
    for key, presented in ((None, "Bearer own"), ("other", "Bearer other")):
        assert await call(client.list_models, api_key=key) == scheduler.offers
        assert scheduler.metadata["authorization"] == presented


@pytest.mark.parametrize("way", ["cancel", "with", "break", "drop"])
async def test_a_reader_that_leaves_cancels_its_request(connect, scheduler, way):
    client = connect()
    stream = client.generate("a")
    start = await scheduler.accept()
    scheduler.emit(start, [1], "x")
    if way == "cancel":
        stream.cancel()
    elif way == "drop":
        del stream
    elif isinstance(client, Client):
        await call(stream.__exit__ if way == "with" else lambda s=stream: next(iter(s)))
    elif way == "with":
        async with stream:
            pass
    else:
        async for _ in stream:
            break
    assert await scheduler.cancels.get() == start.handle
    if way != "drop":
        assert (await failure(stream.result)).code is StatusCode.CANCELLED


async def test_a_refusal_carries_its_code_message_hint_and_trace(connect, scheduler):
    client = connect()
    stream = client.generate("a")
    start = await scheduler.starts.get()
    code = StatusCode.RESOURCE_EXHAUSTED
    scheduler.end(start, code, message="full", retry_after_ms=1500, trace_id="cd")
    error = await failure(stream.accepted)
    assert (error.code, error.message, error.retry_after_s) == (code, "full", 1.5)
    assert stream.trace_id == "cd"
    unary = await failure(client.cancel, "id")
    assert (unary.code, unary.message, unary.retry_after_s) == (code, "busy", 0.25)


@pytest.mark.parametrize("loss", ["request", "call", "reset", "server"])
async def test_an_answer_resumes_from_what_was_received(connect, scheduler, loss):
    client = connect()
    stream = client.generate("a", timeout_s=20, priority=5)
    first = await scheduler.accept()
    scheduler.emit(first, [1, 2], "é", began=[pb.Began(handle=first.handle, weights="w1")])
    await call(stream.read)
    await call(client.set_priority, stream.request_id, 2)
    if loss == "request":
        scheduler.end(first, StatusCode.UNAVAILABLE)
    elif loss == "call":
        scheduler.abort(StatusCode.UNAVAILABLE, "stopping")
    elif loss == "reset":
        scheduler.abort(StatusCode.INTERNAL, "Received RST_STREAM with error code 2")
    else:
        await scheduler.stop()
        await scheduler.start()
    second = await scheduler.accept()
    scheduler.emit(second, [3], "!")
    scheduler.end(second)

    answer = await call(stream.result)
    assert (answer.token_ids, answer.text) == ([1, 2, 3], "é!")
    assert second.request.resume == pb.Resume(token_ids=[1, 2], text_bytes=2, weights="w1")
    assert second.request.request_id == first.request.request_id == stream.request_id
    assert second.request.sampling.seed == first.request.sampling.seed == stream.seed
    assert second.request.priority == 2
    assert 0 < second.timeout_ms < first.timeout_ms <= 20_000


async def test_a_request_lost_before_it_was_accepted_replaces_itself(connect, scheduler):
    stream = connect(connect_timeout_s=20).generate("a")
    first = await scheduler.starts.get()
    scheduler.abort(StatusCode.UNAVAILABLE, "stopping")
    second = await scheduler.starts.get()
    assert (first.request.HasField("resume"), second.request.HasField("resume")) == (False, True)
    assert second.request.request_id == first.request.request_id == stream.request_id


async def test_other_errors_of_a_call_end_its_requests_but_not_the_client(connect, scheduler):
    client = connect()
    stream = client.generate("a")
    await scheduler.accept()
    scheduler.abort(StatusCode.UNAUTHENTICATED, "who?")
    assert str(await failure(stream.result)) == "UNAUTHENTICATED: who?"
    stream = client.generate("b")
    assert (await scheduler.accept()).request.prompt == "b"


async def test_a_scheduler_that_was_never_there_is_named(connect, scheduler):
    await scheduler.stop()
    client = connect(connect_timeout_s=0.1, resume_timeout_s=600)
    for error in (await failure(client.generate("a").result), await failure(client.cluster)):
        assert error.code is StatusCode.UNAVAILABLE
        assert f"no scheduler answers at {scheduler.address}" in error.message


async def test_a_resume_keeps_its_session_and_batch_and_waits_out_a_rate_limit(connect, scheduler):
    stream = connect().generate("a", session_id="s", ends_session=True, batch_id="b")
    await scheduler.accept()
    await call(stream.accepted)
    assert stream.rate_limits is None
    scheduler.abort(StatusCode.UNAVAILABLE, "stopping")
    rate_limits = pb.RateLimits(requests={"limit": 5})
    refusal = {"retry_after_ms": 1, "rate_limits": rate_limits}
    scheduler.end(await scheduler.starts.get(), StatusCode.RESOURCE_EXHAUSTED, **refusal)
    start = await scheduler.starts.get()
    scheduler.send(accepted=[pb.Accepted(handle=start.handle, rate_limits=rate_limits)])
    scheduler.end(start)
    await call(stream.result)
    request = start.request
    assert (request.session_id, request.ends_session, request.batch_id) == ("s", True, "b")
    assert request.HasField("resume") and stream.rate_limits == rate_limits


async def test_resuming_is_given_up_after_the_set_time(connect, scheduler):
    stream = connect(connect_timeout_s=600, resume_timeout_s=0.1).generate("a")
    await scheduler.accept()
    await call(stream.accepted)
    await scheduler.stop()
    assert (await failure(stream.result)).code is StatusCode.UNAVAILABLE


async def test_a_deadline_holds_when_the_scheduler_is_silent(connect, scheduler):
    stream = connect().generate("a", timeout_s=0.01)
    assert (await failure(stream.result)).code is StatusCode.DEADLINE_EXCEEDED


async def test_a_request_too_large_to_send_fails_alone(connect, scheduler):
    client = connect()
    large, small = client.generate("x" * MAX_MESSAGE_BYTES), client.generate("small")
    error = await failure(large.result)
    assert error.code is StatusCode.RESOURCE_EXHAUSTED
    assert "the limit is 67,108,848" in error.message
    assert (await scheduler.accept()).request.request_id == small.request_id


async def test_closing_ends_open_streams_and_refuses_new_ones(connect, scheduler):
    client = connect()
    stream = client.generate("a")
    await scheduler.accept()
    await call(client.close)
    assert (await failure(stream.result)).message == "the client was closed"
    assert (await failure(client.cluster)).message == "the client is closed"
    with pytest.raises(BatonError, match="the client is closed"):
        client.generate("b")


async def test_waiting_for_a_model_ends_when_it_is_ready_or_says_why_not(connect):
    client = connect()
    await call(client.wait_ready)
    await call(client.wait_ready, "alias")
    error = await failure(client.wait_ready, "loading", timeout_s=0.1)
    assert error.message == "not ready after 0.1 s: the workers of 'loading' have not joined"


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_a_type_checker_sees_each_clients_own_signatures():
    program = """
from typing import assert_type
from baton.client import AsyncClient, AsyncStream, Client, Stream
async def use(blocking: Client, waiting: AsyncClient) -> None:
    assert_type(blocking.is_ready(timeout_s=1), bool)
    assert_type(await waiting.is_ready(), bool)
    assert_type(blocking.generate("a"), Stream)
    assert_type(waiting.generate("a"), AsyncStream)
    blocking.set_priority("a", "high")  # type: ignore[arg-type]
    await waiting.cancel("a", "tenant")  # type: ignore[call-arg]
"""
    check = [sys.executable, "-m", "mypy", "--config-file=", "--strict", "--follow-imports=silent"]
    done = subprocess.run([*check, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_docs_give_each_calls_real_signature():
    page = (Path(__file__).parents[3] / "docs/client.md").read_text()
    rows = re.findall(r"^\| `(\w+)(\(.*\))` \|", page.partition("## Other calls")[2], re.M)
    assert len(rows) == 10
    for name, documented in rows:
        _, *parameters = inspect.signature(getattr(Client, name)).parameters.values()
        real = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        assert documented == str(real).replace("'", '"')
