"""Self-paced workers, passthroughs, logprobs and an engine's own requests, over real gRPC."""

import pytest
from grpc import StatusCode

from baton.v1 import common_pb2, scheduler_pb2
from baton.v1 import worker_pb2 as pb
from scheduler_svc.server.requests import output_processor
from tests.support.fakes.echo_worker import hello
from tests.support.fakes.scripted_server import Server
from tests.support.rigs.server_rig import ask, serving

CHAT = {"path": "/v1/chat/completions", "body": b'{"tools": []}'}
FINISHED, RELEASED = pb.UPDATE_KIND_FINISHED, pb.UPDATE_KIND_RELEASED


async def responses(call):
    return [response async for response in call]


async def test_a_server_may_report_many_tokens_at_once_and_finish_without_a_stop_token():
    async with serving() as rig:
        server = await Server.join(rig)
        many = rig.many()
        handle = await many.open(ask("Hi", max_tokens=100))
        attempt = (await server.order("place")).attempt
        server.say(attempts=[attempt] * 60, token_ids=b"abc" * 20)  # past any grant
        server.end(attempt, FINISHED)
        answer = await many.result(handle)
        assert (answer.text, answer.ended.finish_reason) == (
            "abc" * 20,
            scheduler_pb2.FINISH_REASON_STOP,
        )
        await rig.idle()
        assert len(server.worker.orders) == 1


async def test_logprobs_come_with_their_tokens_text():
    async with serving() as rig:
        server = await Server.join(rig, logprobs=True)
        call = rig.stub.Generate(ask("Hi", max_tokens=2, logprobs=1))
        place = await server.order("place")
        assert place.sampling.logprobs == 1
        entries = [
            {"chosen": {"token_id": token, "logprob": -0.5}, "top": [{"token_id": 65}]}
            for token in "é".encode()
        ]
        server.say(attempts=[place.attempt] * 2, token_ids="é".encode(), logprobs=entries)
        got = [entry for response in await responses(call) for entry in response.logprobs]
        assert [(e.chosen.piece, e.chosen.logprob, e.top[0].piece) for e in got] == [
            (b"\xc3", -0.5, b"A"),
            (b"\xa9", -0.5, b"A"),
        ]


async def test_a_reply_comes_back_whole_and_output_that_crossed_a_preemption_is_dropped():
    async with serving() as rig:
        server = await Server.join(rig, slots=1, passthrough=True, adapters=["sql"])
        call = rig.stub.Generate(ask(passthrough=CHAT, priority=10, model="sql"))
        first = await server.order("place")
        assert first.passthrough.body == CHAT["body"]
        many = rig.many()
        urgent = await many.open(ask("Hi", max_tokens=1))
        assert await server.order("release") == first.attempt
        server.relay(first.attempt, b"too late", status=200)
        server.end(first.attempt, FINISHED)
        server.say(attempts=[(place := await server.order("place")).attempt], token_ids=b"!")
        assert (await many.result(urgent)).text == "!"
        assert await server.order("release") == place.attempt
        server.end(place.attempt, RELEASED)

        second, body = (await server.order("place")).attempt, bytes(range(256)) * 3000
        server.relay(second, body, status=200, content_type="text/event-stream")
        server.relay(second, b"end", tokens=7)
        server.end(second, FINISHED)
        got = await responses(call)
        pieces = [response.reply for response in got if response.HasField("reply")]
        assert b"".join(piece.data for piece in pieces) == body + b"end"
        assert [piece.status for piece in pieces] == [200] + [0] * (len(pieces) - 1)
        assert (got[-1].usage.output_tokens, got[-1].usage.preemptions) == (7, 1)


async def test_a_request_for_an_adapter_goes_only_where_that_is_loaded():
    async with serving() as rig:
        plain = await Server.join(rig, "plain", passthrough=True)
        tuned = await Server.join(rig, "tuned", passthrough=True, adapters=["sql"])
        await rig.many().start(*[ask(passthrough=CHAT, model="sql")] * 4)
        assert [(await tuned.order("place")).adapter for _ in range(4)] == ["sql"] * 4
        assert plain.worker.orders == []


async def test_a_resent_request_waits_for_a_worker_that_has_yet_to_rejoin():
    async with serving() as rig:
        await rig.worker()
        await rig.many().open(ask(passthrough=CHAT, resume={}))
        server = await Server.join(rig, passthrough=True)
        assert (await server.order("place")).passthrough.body == CHAT["body"]


async def test_an_answer_that_a_broken_report_completes_is_not_run_again():
    async with serving() as rig:
        server = await Server.join(rig)
        many = rig.many()
        handle = await many.open(ask("Hi", max_tokens=2))
        server.say(attempts=[(await server.order("place")).attempt] * 3, token_ids=b"abc")
        assert (await many.result(handle)).text == "ab"


async def test_room_is_taken_for_an_urgent_request_although_no_report_comes():
    async with serving(stall_timeout_s=3600) as rig:
        server = await Server.join(rig, slots=1, passthrough=True)
        many = rig.many()
        await many.open(ask(passthrough=CHAT, priority=30))
        first = (await server.order("place")).attempt
        await many.open(ask(passthrough=CHAT, priority=20))
        assert await server.order("release") == first
        await many.open(ask(passthrough=CHAT, priority=0))
        server.end(first, RELEASED)
        second = (await server.order("place")).attempt
        assert await server.order("release") == second


async def test_a_reply_that_is_not_read_ends_at_the_limit(monkeypatch):
    monkeypatch.setattr(output_processor, "MAX_UNREAD_REPLY_BYTES", 100)
    async with serving() as rig:
        server = await Server.join(rig, passthrough=True)
        many = rig.many()
        handle = await many.open(ask(passthrough=CHAT), credit_tokens=1)
        attempt = (await server.order("place")).attempt
        server.relay(attempt, b"x" * 101, status=200)
        assert (await many.result(handle)).code is StatusCode.ABORTED
        assert await server.order("release") == attempt


async def test_the_offer_says_what_is_taken_and_the_rest_is_refused_by_name():
    async with serving() as rig:
        await Server.join(rig, passthrough=True, penalties=True, adapters=["sql"])
        (offer,) = (await rig.stub.ListModels(scheduler_pb2.ListModelsRequest())).models
        taken = {field.name for field, value in offer.ListFields() if value is True}
        assert taken == {"ready", "tokens", "text", "chat", "parses", "passthrough", "penalties"}
        assert offer.adapters == ["sql"]
        many = rig.many()
        for request, words in (
            (ask("Hi", logprobs=0), "takes sampling.logprobs"),
            (ask("Hi", logprobs=21), "sampling.logprobs must be from 0 to 20"),
            (ask("Hi", presence_penalty=2.5), "sampling.presence_penalty"),
            (ask("Hi", repetition_penalty=0), "sampling.repetition_penalty"),
            (ask("Hi", model="sql"), "needs a passthrough"),
            (ask("Hi", passthrough=CHAT), "exactly one of"),
            (ask(passthrough=CHAT | {"path": "/admin"}), "passthrough.path"),
        ):
            answer = await many.run(request)
            assert answer.code is StatusCode.INVALID_ARGUMENT
            assert words in answer.ended.message


async def test_a_ticket_goes_from_the_prefill_server_to_the_decode_server():
    async with serving() as rig:
        prefill = await Server.join(rig, "p", "prefill", transfer=True)
        decode = await Server.join(rig, "d", "decode", transfer=True)
        many = rig.many()
        handle = await many.open(ask("Hi", presence_penalty=0))
        source = await prefill.order("place")
        assert source.hand_off
        prefill.end(source.attempt, pb.UPDATE_KIND_PREFILLED, ticket=b"blocks 3, 4")
        place = await decode.order("place")
        assert place.awaits_pull and not place.hand_off
        assert (await decode.order("pull")).ticket == b"blocks 3, 4"
        decode.end(place.attempt, pb.UPDATE_KIND_PULLED)
        assert await prefill.order("release") == source.attempt
        decode.end(place.attempt, pb.UPDATE_KIND_FAILED, error="too long", invalid=True)
        answer = await many.result(handle)
        assert answer.code is StatusCode.INVALID_ARGUMENT
        assert "too long" in answer.ended.message


async def test_an_engine_s_own_requests_run_and_yield_by_handle_and_end_with_its_epoch():
    async with serving(max_waiting_requests=1) as rig:
        server = await Server.join(rig, slots=1, no_tokens=True)
        batch = {"handle": 1, "request_id": "batch\n", "priority": 10, "prompt_tokens": 2**31}
        server.own(batch | {"output_tokens": 5}, started=1)
        await rig.reach("batch ", "prefilling")
        server.own({"handle": 2, "prompt_tokens": 8}, {"handle": 3, "prompt_tokens": 8})
        assert await server.order("evict") == 1
        server.own(stopped=1)
        assert await server.order("run") == 2
        server.say(own={"handles": [2], "output_tokens": [3]})
        await rig.reach("own-2", "decoding")
        server.own(finished=2)
        assert await server.order("run") == 3
        refused = await rig.many().run(ask("Hi"))
        assert "no worker of this model takes prompt" in refused.ended.message
        server.worker.call.cancel()
        await rig.idle()


async def test_own_requests_are_charged_once_for_a_shared_prefix_whatever_their_hashes():
    async with serving() as rig:
        server = await Server.join(rig, slots=4, no_tokens=True)
        size, used = hello("e", "mixed").model.block_tokens, []
        looping = [7, 0x7B6515258B1AD69A, 7]  # with no salt, the first two chain to one hash
        prompts = [[7, 7, 7], [7, 7, 7, 1, 2, 3], looping, [8, 7, 7]]
        for handle, hashes in enumerate(prompts, 1):
            own = {"prompt_tokens": 3 * size + 1, "max_tokens": 1, "block_hashes": hashes}
            server.own(own | {"handle": handle})
            assert await server.order("run") == handle
            used.append((await rig.state()).workers[0].kv_blocks_used)
        assert used == [4, 5, 8, 12]
        for handle in range(1, 5):
            server.own(finished=handle)
        await rig.idle()


@pytest.mark.parametrize(
    ("report", "words"),
    [
        ({"own": {"handles": [9], "output_tokens": [1]}}, "handle 9, which is not live"),
        ({"own": {"handles": [9]}}, "1 handles and 0 output_tokens"),
        ({"own": {"announced": [{"handle": 1}, {"handle": 1}]}}, "handle 1, which is live"),
        ({"own": {"announced": [{"handle": 1}], "events": [{"handle": 1}]}}, "kind 0 is unknown"),
        ({"attempts": ["A"] * 3, "token_ids": [1] * 3}, "past its max_tokens"),
        ({"relayed": [{"attempt": "A"}]}, "output of the wrong kind"),
        ({"logprobs": [common_pb2.Logprobs()]}, "1 logprobs, and 0 of its tokens"),
        ({"updates": [{"attempt": "A", "kind": "UPDATE_KIND_PREFILLED"}]}, "prefilled, unasked"),
    ],
)
async def test_a_server_that_breaks_the_protocol_is_told_why(report, words):
    def fill(value):
        if isinstance(value, dict):
            return {key: fill(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(fill, value))
        return attempt if value == "A" else value

    async with serving() as rig:
        server = await Server.join(rig)
        await rig.many().open(ask("Hi", max_tokens=2))
        attempt = (await server.order("place")).attempt
        server.say(**fill(report))
        code, details = await server.worker.status()
        assert code is StatusCode.INVALID_ARGUMENT
        assert words in details
