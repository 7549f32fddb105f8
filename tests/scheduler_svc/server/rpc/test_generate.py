"""Answers as a client of the bare protocol sees them."""

import asyncio

import grpc
import pytest
from grpc import StatusCode

from baton.v1 import scheduler_pb2 as pb
from baton.v1.scheduler_pb2_grpc import SchedulerServiceStub
from scheduler_svc.server import limits
from tests.support.fakes.echo_worker import EOS
from tests.support.rigs.server_rig import ask, serving, until

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH


async def test_generate_streams_ids_first_and_usage_last():
    async with serving() as rig:
        await rig.worker()
        call = rig.stub.Generate(ask("héllo ", max_tokens=14, seed=0, request_id="mine"))
        first, *rest = [response async for response in call]
    assert (first.request_id, first.HasField("seed"), first.seed) == ("mine", True, 0)
    assert len(first.trace_id) == 32
    assert "".join(response.text for response in rest) == "héllo héllo "
    assert bytes(t for response in rest for t in response.token_ids) == "héllo héllo ".encode()
    assert [response.weights for response in rest] == ["v1"] + [""] * (len(rest) - 1)
    assert [response.finish_reason for response in rest] == [0] * (len(rest) - 1) + [LENGTH]
    assert rest[-1].usage == pb.Usage(prompt_tokens=7, output_tokens=14)


async def test_a_worker_gets_complete_sampling_and_no_stop_strings():
    async with serving() as rig:
        worker = await rig.worker()
        many = rig.many()
        request = ask([1, EOS], temperature=0.5, top_k=3, stop_token_ids=[9], stop=["x"])
        answer = await many.run(request)
        await many.run(ask([1], max_tokens=1, ignore_eos=True, top_p=0.25))
    first, second = (place.sampling for place in worker.places)
    assert (first.temperature, first.top_k, first.top_p) == (0.5, 3, 1.0)
    assert (first.seed, first.max_tokens) == (answer.accepted.seed, 2**21 - 2)
    assert (first.stop_token_ids, first.stop) == ([9, EOS], [])
    assert (second.stop_token_ids, second.top_p) == ([], 0.25)
    assert worker.places[0].request_id == answer.accepted.request_id != ""


@pytest.mark.parametrize(
    ("request_", "token_ids", "text", "reason"),
    [
        (ask([97, EOS, 98]), [97, EOS], "a", STOP),
        (ask([97, EOS], max_tokens=2), [97, EOS], "a", STOP),
        (ask([97, EOS], max_tokens=3, ignore_eos=True), [97, EOS, 97], "aa", LENGTH),
        (ask("abc", stop_token_ids=[98]), b"ab", "a", STOP),
        (ask("one END two", stop=["END"]), b"one END", "one ", STOP),
        (ask("EN? END", stop=["END"]), b"EN? END", "EN? ", STOP),
        (ask("an EN", stop=["END"], max_tokens=5), b"an EN", "an EN", LENGTH),
        (ask("aEND", stop=["END"], max_tokens=4), b"aEND", "a", STOP),
        (ask("aé", max_tokens=2), b"a\xc3", "a\ufffd", LENGTH),
        (ask(messages=[{"role": "u", "content": "hi"}], max_tokens=5), b"u:hi;", "u:hi;", LENGTH),
    ],
)
async def test_an_answer_ends_where_it_should(request_, token_ids, text, reason):
    async with serving() as rig:
        await rig.worker()
        answer = await rig.many().run(request_)
        await rig.idle()
    assert (answer.token_ids, answer.text) == (list(token_ids), text)
    assert (answer.ended.finish_reason, answer.ended.usage.output_tokens) == (
        reason,
        len(token_ids),
    )


async def test_many_requests_share_messages_and_keep_their_own_tokens():
    async with serving() as rig:
        await rig.worker("p", "prefill")
        await rig.worker("d", "decode")
        many = rig.many()
        handles = await many.start(*(ask(f"{n:03} ", max_tokens=40) for n in range(200)))
        await many.call.done_writing()
        assert await many.status() == (StatusCode.OK, "")
    assert [many.answers[h].text for h in handles] == [f"{n:03} " * 10 for n in range(200)]
    assert many.messages < 200 * 40 / 4


async def test_a_pull_carries_the_sources_address_and_secret():
    async with serving(lending=False) as rig:
        prefill, decode = await rig.worker("p", "prefill"), await rig.worker("d", "decode")
        assert (await rig.many().run(ask("abc", max_tokens=5))).text == "abcab"
    (source,), (destination,) = prefill.places, decode.places
    (pull,) = (order.pull for order in decode.orders if order.HasField("pull"))
    assert (pull.source_attempt, pull.source_secret) == (source.attempt, source.kv_secret)
    assert pull.source_address == prefill.hello.kv_address
    assert len(source.kv_secret) == 16
    assert source.kv_secret != destination.kv_secret
    assert bytes(list(destination.token_ids)) == b"abca"


async def test_a_prompt_of_a_million_tokens_is_served():
    async with serving() as rig:
        await rig.worker(batch_tokens=2**18)
        answer = await rig.many().run(ask("0123456789" * 100_000, max_tokens=3))
    assert (answer.text, answer.ended.usage.prompt_tokens) == ("012", 1_000_000)


async def test_credit_limits_what_is_sent_and_a_result_waits_for_it():
    async with serving() as rig:
        await rig.worker()
        many = rig.many()
        handle = await many.open(ask("abcdefgh", max_tokens=8), tokens=3, credit_tokens=3)
        await rig.idle()
        await many.run(ask("x", max_tokens=1))
        assert (many.answers[handle].text, many.answers[handle].ended) == ("abc", None)
        await many.send(credits=[pb.Credit(handle=handle, tokens=5)])
        assert (await many.result(handle)).text == "abcdefgh"


async def test_a_finished_answer_without_credit_can_be_cancelled_or_let_go():
    async with serving() as rig:
        await rig.worker()
        many = rig.many()
        dropped, kept = [
            await many.open(ask("abcd", max_tokens=4), 1, credit_tokens=1) for _ in "12"
        ]
        await rig.idle()
        await many.send(cancels=[dropped, 999], credits=[pb.Credit(handle=999, tokens=1)])
        await many.call.done_writing()
        assert (await many.status())[0] is StatusCode.OK
    assert (many.answers[dropped].code, many.answers[dropped].text) == (StatusCode.CANCELLED, "a")
    assert (many.answers[kept].code, many.answers[kept].text) == (StatusCode.OK, "abcd")


async def test_a_request_far_ahead_of_its_credit_pauses_and_others_go_on(monkeypatch):
    monkeypatch.setattr("scheduler_svc.server.requests.output_processor.HOLD_AHEAD_TOKENS", 100)
    monkeypatch.setattr("scheduler_svc.server.rpc.responses.HOLD_AHEAD_TOKENS", 100)
    async with serving() as rig:
        await rig.worker(max_sequences=1)
        many = rig.many()
        slow = await many.open(ask("ab", max_tokens=400, request_id="slow"), credit_tokens=10)
        await rig.reach("slow", "paused")
        assert (await many.run(ask("xy", max_tokens=4))).text == "xyxy"
        (state,) = (await rig.state()).requests
        assert 110 <= state.output_tokens <= 110 + 32
        assert state.reason == "its client is not reading"
        await many.send(credits=[pb.Credit(handle=slow, tokens=390)])
        assert (await many.result(slow)).text == "ab" * 200


async def test_a_client_that_stops_reading_its_socket_is_paused_and_loses_nothing():
    small_window = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64))
    async with serving() as rig:
        await rig.worker()
        stub = SchedulerServiceStub(rig.channel(*small_window))
        call = stub.Generate(ask("ab", request_id="deaf"))
        await rig.reach("deaf", "paused")
        assert (await rig.many().run(ask("xy", max_tokens=4))).text == "xyxy"
        paused_at = (await rig.state()).requests[0].output_tokens
        text, longest = "", 0
        async for response in call:
            text, longest = text + response.text, max(longest, len(response.token_ids))
            if len(text) > paused_at + 10:
                break
    assert text == ("ab" * len(text))[: len(text)]
    assert limits.HOLD_AHEAD_TOKENS <= longest <= limits.HOLD_AHEAD_TOKENS + 32


async def test_reusing_a_live_handle_ends_the_call_and_its_requests():
    async with serving() as rig:
        await rig.worker(steps=0)
        many = rig.many()
        handle = await many.open(ask("a"))
        await many.send(starts=[pb.Start(handle=handle, request=ask("b"))])
        code, details = await many.status()
        await rig.idle()
    assert (code, "handle 1 is live" in details) == (StatusCode.INVALID_ARGUMENT, True)


async def test_a_live_id_is_taken_only_within_its_tenant():
    async with serving() as rig:
        await rig.worker(steps=0)
        many = rig.many()
        mine = await many.open(ask("a", request_id="r", tenant="me"))
        yours = await many.open(ask("a", request_id="r", tenant="you"))
        twin = await many.run(ask("a", request_id="r", tenant="me"))
        assert twin.code is StatusCode.ALREADY_EXISTS
        await rig.stub.Cancel(pb.CancelRequest(request_id="r", tenant="me"))
        assert (await many.result(mine)).code is StatusCode.CANCELLED
        with pytest.raises(grpc.aio.AioRpcError) as error:
            await rig.stub.Cancel(pb.CancelRequest(request_id="r", tenant="me"))
        assert error.value.code() is StatusCode.NOT_FOUND
        assert many.answers[yours].ended is None


async def test_a_call_has_a_limit_of_open_requests(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_REQUESTS", 2)
    async with serving() as rig:
        many = rig.many()
        *_, third = await many.start(ask("a"), ask("b"), ask("c"))
        assert (await many.result(third)).code is StatusCode.RESOURCE_EXHAUSTED
        assert (await rig.state(model="")).waiting == 2


async def test_a_failure_on_the_worker_ends_only_that_request():
    async with serving() as rig:
        worker = await rig.worker(steps=0)
        many = rig.many()
        bad, good = await many.start(ask(b"a", max_tokens=2), ask(b"b", max_tokens=2))
        await until(lambda: len(worker.places) == 2)
        attempt = worker.places[0].attempt
        del worker.sequences[attempt]
        update = {"attempt": attempt, "kind": "UPDATE_KIND_FAILED", "error": "bad\x1b[0m\nluck"}
        worker.send(report={"updates": [update]})
        worker.allow()
        failed, fine = await asyncio.gather(many.result(bad), many.result(good))
    assert (failed.code, fine.text) == (StatusCode.INTERNAL, "bb")
    assert failed.ended.message.endswith("bad [0m luck")
