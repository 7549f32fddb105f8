"""Requests of a caller that does its own text work, by the bare protocol and the Python client."""

import contextlib
from array import array

import pytest
from grpc import StatusCode

from baton.client import AsyncClient, FrontEnd
from baton.net.protocol import FINISH_WINDOW_TOKENS
from baton.v1 import scheduler_pb2 as pb
from baton.v1 import worker_pb2
from scheduler_svc.server.limits import HOLD_AHEAD_TOKENS
from tests.support.fakes.echo_worker import BYTES, EOS, run_of
from tests.support.rigs.secured import ACME, KEYS, OPERATOR, WORKER, configured, outcome
from tests.support.rigs.server_rig import ask, serving, until

STOP, LENGTH = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH


async def digest_of(rig):
    return (await rig.stub.ListModels(pb.ListModelsRequest())).models[0].text_digest


def packed(digest, prompt=b"abc", **values):
    prompt = array("i", list(prompt)).tobytes()
    return ask(packed_prompt=prompt, front_end={"text_digest": digest}, **values)


async def finish(many, handle, output_tokens):
    await many.send(finishes=[pb.Finish(handle=handle, output_tokens=output_tokens)])
    return (await many.result(handle)).ended


async def test_an_answer_has_tokens_and_no_text_by_either_call():
    async with serving() as rig:
        await rig.worker()
        request, many = packed(await digest_of(rig), max_tokens=90), rig.many()
        events = [event async for event in rig.stub.Generate(request)]
        answer = await many.run(request)
    assert [t for event in events for t in event.token_ids] == answer.token_ids == [*b"abc"] * 30
    assert "".join(event.text for event in events) == answer.text == ""
    assert answer.tokens_in_runs
    assert events[-1].usage == answer.ended.usage == pb.Usage(prompt_tokens=3, output_tokens=90)


@pytest.mark.parametrize(
    ("values", "written"),
    [({}, [98, EOS]), ({"stop_token_ids": [99]}, [98, 99])],
)
async def test_a_stop_token_in_a_run_ends_its_own_answer_only(values, written):
    async with serving() as rig:
        worker, many = await rig.worker(steps=0), rig.many()
        digest = await digest_of(rig)
        stops, goes_on = await many.start(
            packed(digest, **values), packed(digest, ignore_eos=True, max_tokens=9)
        )
        await until(lambda: len(worker.places) == 2)
        worker.allow(1)
        await until(lambda: many.answers[goes_on].token_ids)
        worker.send(report={"runs": [run_of({p.attempt: written for p in worker.places})]})
        answer = await many.result(stops)
    assert answer.token_ids == many.answers[goes_on].token_ids == [97, *written]
    assert (answer.ended.finish_reason, many.answers[goes_on].ended) == (STOP, None)


async def test_a_bad_request_is_refused_by_name():
    async with serving() as rig:
        worker, many = await rig.worker(), rig.many()
        digest = await digest_of(rig)
        for request, words in [
            (ask(packed_prompt=b"abcde"), "packed_prompt has 5 bytes"),
            (packed(digest, [1, -1]), "packed_prompt has -1"),
            (packed(digest, [257]), "has 257"),
            (packed(digest, prompt_token_ids=[1]), "and 2 are"),
            (packed(digest, stop=["x"]), "no sampling.stop"),
            (ask("text", front_end={"text_digest": digest}), "needs a prompt of tokens"),
        ]:
            answer = await many.run(request)
            assert (answer.code, words in answer.ended.message) == (
                StatusCode.INVALID_ARGUMENT,
                True,
            )
    assert worker.places == []


async def test_after_a_new_template_only_an_answer_that_has_begun_may_use_the_old_digest():
    async with serving() as rig:
        await rig.worker()
        old, many = await digest_of(rig), rig.many()
        await rig.worker("new", tokenizer=worker_pb2.Tokenizer(chat_template="new"))
        resume = {"token_ids": [97], "weights": "v1"}
        for stale in (packed(old), packed(old, resume={}), packed("0-" + old, resume=resume)):
            assert (await many.run(stale)).code is StatusCode.FAILED_PRECONDITION
        assert (await many.run(packed(old, max_tokens=3, resume=resume))).token_ids == [98, 99]
        assert (await many.run(packed(await digest_of(rig), max_tokens=1))).token_ids == [97]


async def test_a_digest_is_checked_also_if_the_request_came_before_any_worker():
    async with serving() as rig:
        many = rig.many()
        handle = await many.open(packed("stale"))
        worker = await rig.worker()
        assert ((await many.result(handle)).code, worker.places) == (
            StatusCode.FAILED_PRECONDITION,
            [],
        )


async def test_credit_splits_a_run_and_an_unread_answer_is_paused():
    async with serving() as rig:
        worker, many, length = await rig.worker(steps=1), rig.many(), 2 * HOLD_AHEAD_TOKENS
        request = packed(await digest_of(rig), b"a", max_tokens=length, request_id="r")
        handle = await many.open(request, tokens=1, credit_tokens=3)
        worker.send(report={"runs": [run_of({worker.places[0].attempt: b"aaaa"})]})
        worker.sequences[worker.places[0].attempt].length += 4
        worker.allow()
        await rig.reach("r", "paused")
        assert len(many.answers[handle].token_ids) == 3
        await many.send(credits=[pb.Credit(handle=handle, tokens=length)])
        assert (await many.result(handle)).token_ids == [97] * length


@pytest.mark.parametrize(
    ("claimed", "counted"), [(1090, 1090), (5000, 1100), (0, 1100 - FINISH_WINDOW_TOKENS)]
)
async def test_a_finish_is_a_success_at_a_length_within_its_window(claimed, counted):
    async with serving() as rig:
        await rig.worker(steps=3)
        resume = {"token_ids": [97] * 1098, "weights": "v1"}
        many, request = rig.many(), packed(await digest_of(rig), b"a", resume=resume)
        handle = await many.open(request, tokens=2, credit_tokens=2)
        ended = await finish(many, handle, claimed)
        await rig.idle()
    assert (ended.code, ended.finish_reason, ended.usage.output_tokens) == (0, STOP, counted)


async def test_a_finish_may_cross_the_end_and_is_ignored_without_front_end():
    async with serving() as rig:
        await rig.worker()
        many, request = rig.many(), packed(await digest_of(rig), max_tokens=6)
        unsent = await many.open(request, tokens=3, credit_tokens=3)
        sent = await many.open(request)
        text = await many.open(ask("abc", max_tokens=6), tokens=3, credit_tokens=3)
        await many.result(sent)
        await rig.idle()
        await many.send(finishes=[pb.Finish(handle=h, output_tokens=1) for h in (sent, text, 99)])
        ended = await finish(many, unsent, 2)
        await many.send(credits=[pb.Credit(handle=text, tokens=3)])
        assert (await many.result(text)).ended.finish_reason == LENGTH
    assert (ended.finish_reason, ended.usage.output_tokens) == (STOP, 2)


async def test_a_finish_has_its_usage_while_a_resumed_answer_waits_for_a_worker():
    async with serving() as rig:
        many = rig.many()
        handle = await many.open(packed("any", resume={"token_ids": b"abca", "weights": "v1"}))
        assert (await finish(many, handle, 2)).usage == pb.Usage(prompt_tokens=3, output_tokens=2)


@pytest.mark.parametrize("meanwhile", ["nothing", "its end", "a lost scheduler"])
async def test_the_client_finishes_an_answer_whatever_that_crosses(meanwhile):
    async with contextlib.AsyncExitStack() as server:
        rig = await server.enter_async_context(serving())
        worker = await rig.worker(steps=4)
        async with AsyncClient(f"127.0.0.1:{rig.port}") as client:
            front_end = FrontEnd(await digest_of(rig), may_finish=True)
            stream, read = client.generate([*b"abc"], front_end=front_end, max_tokens=6), []
            while len(read) < 4:
                read += (await stream.read()).token_ids
            with pytest.raises(ValueError, match="from 0 to 4, not 5"):
                stream.finish(5)
            if meanwhile == "its end":
                worker.allow()
                await rig.idle()
            elif meanwhile == "a lost scheduler":
                await server.aclose()
            stream.finish(2)
            answer = await stream.result()
    assert (list(answer.token_ids), answer.finish_reason) == ([97, 98], "stop")
    assert (answer.usage.prompt_tokens, answer.usage.output_tokens) == (3, 2)


async def test_the_tokenizer_is_served_once_a_worker_has_brought_one():
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        assert (await outcome(client.get_tokenizer())).startswith("NOT_FOUND")
        await rig.worker()
        await rig.worker("ids", "mixed", "bare", tokenizer=None)
        served = await client.get_tokenizer("echo")
        offers = {offer.name: offer for offer in (await client.list_offers()).models}
        assert "'bare' has no tokenizer" in await outcome(client.get_tokenizer("bare"))
    assert worker_pb2.Tokenizer.FromString(served.tokenizer) == BYTES
    assert served.text_digest == offers["echo"].text_digest != offers["bare"].text_digest == ""
    assert (offers["echo"].vocab_size, offers["echo"].eos_token_ids) == (257, [EOS])


async def test_a_key_decides_who_the_caller_is_and_what_it_may_ask(tmp_path):
    async with configured(tmp_path, **KEYS, tenants={"acme": {"weight": 3}}) as rig:
        await rig.worker()
        acme, operator = [await rig.client(key).list_offers(tenant="x") for key in (ACME, OPERATOR)]
        roles = {None: "UNAUTHENTICATED", WORKER: "PERMISSION_DENIED", ACME: "OK", OPERATOR: "OK"}
        for key, expected in roles.items():
            client = rig.client(key)
            for call in (client.list_offers, client.get_tokenizer, client.get_load):
                assert (await outcome(call())).startswith(expected)
        assert (await outcome(rig.client(ACME).get_load("echo", -6))).startswith(
            "PERMISSION_DENIED"
        )
    fixed = pb.Caller(tenant="acme", tenant_is_fixed=True, weight=3, most_urgent_priority=-5)
    assert (acme.caller, operator.caller) == (fixed, pb.Caller(tenant="x", weight=1))


async def test_the_client_resumes_an_answer_at_another_scheduler():
    async with serving() as one, serving() as two:
        await one.worker(steps=4), await two.worker()
        clients = [AsyncClient(f"127.0.0.1:{rig.port}") for rig in (one, two)]
        async with clients[0], clients[1]:
            front_end = FrontEnd(await digest_of(one))
            stream, read = clients[0].generate([*b"abc"], front_end=front_end, max_tokens=60), []
            while len(read) < 4:
                read += (await stream.read()).token_ids
            stream.move_to(clients[1])
            read += [token async for piece in stream for token in piece.token_ids]
            answer = await stream.result()
    assert read == answer.token_ids == [*b"abc"] * 20
    assert (answer.text, answer.usage.prompt_tokens, answer.usage.output_tokens) == ("", 3, 60)


@pytest.mark.parametrize(("of_all", "of_tenant"), [(24, 10**12), (10**12, 24)])
async def test_a_load_names_the_lower_limit_of_the_queue(of_all, of_tenant):
    async with serving(max_waiting_requests=of_all, max_tenant_waiting_requests=of_tenant) as rig:
        await rig.worker()
        assert (await rig.stub.GetLoad(pb.GetLoadRequest())).max_waiting == 24
