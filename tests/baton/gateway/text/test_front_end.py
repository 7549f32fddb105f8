"""The gateway does its own text work, and callers cannot tell."""

import asyncio
import json
import threading

import pytest
import tokenizers as library
from grpc import StatusCode
from tokenizers import decoders, pre_tokenizers

from baton.client import AsyncClient, BatonError
from baton.gateway import catalog
from baton.gateway.http.context import BaseContext
from baton.gateway.pipeline import prompts
from baton.gateway.text import tokenizers
from baton.text import Codec, grammars
from baton.text.lanes import Share
from baton.v1 import scheduler_pb2 as pb
from baton.v1.worker_pb2 import Tokenizer
from tests.support.fakes.echo_worker import BYTES, EOS, hello
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, configured
from tests.support.rigs.server_rig import serving, until

TRACED = {"request_id": "r", "seed": 1}
LOUD = Tokenizer(chat_template="{% for m in messages %}{{ m.content | upper }}!{% endfor %}")


def address(rig):
    return f"127.0.0.1:{rig.port}"


def told(got):
    """What a reply says, however it was cut into events."""
    if got.status != 200:
        return got.status, got.error | {"trace_id": ""}
    bodies = got.events[:-1] or [got.json]
    choices = {}
    for choice in (choice for body in bodies for choice in body["choices"]):
        text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get(
            "content"
        )
        before = choices.get(choice["index"], ("", None))[0]
        choices[choice["index"]] = (before + (text or ""), choice["finish_reason"])
    return choices, bodies[-1]["usage"]


@pytest.mark.parametrize("stream", [False, True])
async def test_replies_and_errors_are_those_that_the_scheduler_gives_to_text(monkeypatch, stream):
    oracle = [{"role": "oracle", "content": "two\nlines" * 100}]
    bodies = [
        {"prompt": "a€😀b", "max_tokens": 30},
        {"prompt": "€", "max_tokens": 4},  # it ends inside a character
        {"prompt": "one two", "stop": ["o t", "twoo"], "ignore_eos": True, "max_tokens": 500},
        {"prompt": "abc", "stop": "cab", "max_tokens": 5},  # at the last token
        {"prompt": "abc", "stop": "cab", "max_tokens": 4},  # what was held back is no stop
        {"prompt": "a€b", "stop": "€", "n": 2},
        {"prompt": ["abc", [120, 121]], "stop_token_ids": [99]},
        {"prompt": [97, EOS, 98]},
        {"prompt": [97, EOS, 98], "ignore_eos": True},
        {"messages": HI, "max_tokens": 20, "stop": ";u"},
        {"messages": oracle},
        {"messages": [{"role": "a\nb", "content": ""}]},
        {"prompt": [257]},
        {"prompt": [-1]},
        {"prompt": "a", "stop": ["x"] * 65},
        {"prompt": "a", "stop_token_ids": [300]},
        {"prompt": "a", "tenant": "a\nb"},
    ]
    more = TRACED | {"stream": stream, "stream_options": {"include_usage": True}}

    async def replies():
        async with gateway(address(rig)) as caller:
            return [
                told(await caller.post(CHAT if "messages" in body else TEXT, body | more))
                for body in bodies
            ]

    async with serving() as rig:
        await rig.worker()
        own = await replies()
        monkeypatch.setattr(tokenizers.Tokenizers, "find", lambda *_: asyncio.sleep(0))
        assert own == await replies()
    assert own[2][0] == {0: ("one ", "stop")} and own[2][1]["completion_tokens"] == 8


@pytest.fixture
async def scripted(scheduler):
    """The scripted scheduler, with a tokenizer of bytes for its model."""
    scheduler.offer_text("own", "first", BYTES)
    return scheduler


async def streaming(caller, scheduler, **more):
    body = {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}} | more
    return asyncio.create_task(caller.post(TEXT, body)), await scheduler.accept()


async def test_a_character_and_a_stop_string_may_span_reports(caller, scripted):
    call, start = await streaming(caller, scripted, stop="STOP")
    request = start.request
    assert (request.packed_prompt, request.prompt) == (b"a\0\0\0", "")
    assert request.front_end == pb.FrontEnd(text_digest="first", may_finish=True)
    assert not request.sampling.stop
    for piece in (b"x\xe2", b"\x82", b"\xacyS", b"T", b"OPmore"):
        scripted.emit(start, piece, "")
    assert await scripted.finishes.get() == pb.Finish(handle=start.handle, output_tokens=9)
    scripted.emit(start, b"late", "")
    scripted.end(start, usage={"prompt_tokens": 1, "output_tokens": 9, "cached_tokens": 1})
    choices, usage = told(await call)
    assert (choices, usage["completion_tokens"]) == ({0: ("x€y", "stop")}, 9)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 1}


@pytest.mark.parametrize("code", [StatusCode.OK, StatusCode.INTERNAL])
async def test_what_the_scheduler_did_after_the_stop_string_does_not_count(caller, scripted, code):
    call = asyncio.create_task(caller.post(TEXT, {"prompt": "a", "stop": "c", "logprobs": 0}))
    start = await scripted.accept()
    logprobs = [{"chosen": {"token_id": byte, "piece": bytes([byte])}} for byte in b"abcde"]
    ended = pb.Ended(handle=start.handle, code=code.value[0], finish_reason=pb.FINISH_REASON_LENGTH)
    ended.usage.prompt_tokens, ended.usage.output_tokens = 1, 5
    extras = [{"handle": start.handle, "logprobs": logprobs}]
    scripted.emit(start, b"abcde", "", extras=extras, ended=[ended])
    choices, usage = told(got := await call)
    assert (choices, usage["total_tokens"]) == ({0: ("ab", "stop")}, 4)
    assert got.json["choices"][0]["logprobs"]["tokens"] == ["a", "b", "c"]


@pytest.mark.parametrize("more", [b"", b"b"])
async def test_a_stop_token_needs_a_finish_only_if_the_scheduler_goes_on(caller, scripted, more):
    call, start = await streaming(caller, scripted, stop_token_ids=[0])
    for piece in filter(None, (b"a", b"\0", more)):
        scripted.emit(start, piece, "")
    if more:
        assert (await scripted.finishes.get()).output_tokens == 2
    scripted.end(start, usage={"output_tokens": 2})
    assert told(await call)[0] == {0: ("a", "stop")}
    later, start = await streaming(caller, scripted)  # it follows any Finish on the same call
    scripted.end(start)
    await later
    assert scripted.finishes.empty()


async def test_half_a_character_and_half_a_stop_string_outlive_the_scheduler(caller, scripted):
    call, start = await streaming(caller, scripted, stop="S€")
    scripted.emit(start, b"xS\xe2", "")
    scripted.abort(StatusCode.UNAVAILABLE, "gone")
    again = await scripted.accept()
    assert bytes(list(again.request.resume.token_ids)) == b"xS\xe2"
    scripted.emit(again, b"\x82\xacz", "")
    await scripted.finishes.get()
    scripted.abort(StatusCode.UNAVAILABLE, "gone again")
    choices, usage = told(await call)
    assert (choices, usage["total_tokens"]) == ({0: ("x", "stop")}, 6)


async def test_each_report_is_one_event_also_over_http_1_0(caller, scripted):
    reader, writer = await asyncio.open_connection(*caller.url.removeprefix("http://").split(":"))
    body = json.dumps({"prompt": "a", "stream": True})
    writer.write(f"POST {TEXT} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    start = await scripted.accept()
    for number, text in enumerate(["ab", '""é', "cd"]):
        scripted.emit(start, text.encode(), "")
        if not number:
            await reader.readuntil(b"\r\n\r\n")
        event = json.loads((await reader.readuntil(b"\n\n")).removeprefix(b"data: "))
        assert event["choices"][0]["text"] == text
    writer.close()
    assert await scripted.cancels.get() == start.handle


async def test_a_caller_that_does_not_read_is_given_no_more_credit(caller, scripted):
    body = {"prompt": "a", "stream": True, "model": "own", "request_id": "r" * 200}
    call = asyncio.ensure_future(caller.session.post(caller.url + TEXT, json=body))
    start, sent = await scripted.accept(), 0
    # Each piece earns credit when it is taken, so the first that earns none has been held up.
    with pytest.raises(TimeoutError):
        while (sent := sent + 1) < 2000:
            scripted.emit(start, b"\x01" * 2**13, "")
            await asyncio.wait_for(scripted.credits.get(), 0.5)
    scripted.end(start)
    assert (await (await call).read()).count(b"\\u0001") == sent * 2**13


@pytest.mark.parametrize("through", ["gateway", "scheduler"])
async def test_a_next_turn_is_tokenized_from_its_tenants_own_cache(monkeypatch, through):
    words = library.Tokenizer(library.models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenized, encode = [], Codec._encode_whole
    monkeypatch.setattr(Codec, "_encode_whole", lambda *a: tokenized.append(a[1]) or encode(*a))
    if through == "scheduler":
        monkeypatch.setattr(tokenizers.Tokenizers, "find", lambda *_: asyncio.sleep(0))
    async with serving() as rig, gateway(address(rig)) as caller:
        await rig.worker(tokenizer=Tokenizer(tokenizer_json=words.to_str()))
        for tenant, pairs, is_cached in [("a", 3000, False), ("a", 3010, True), ("b", 3010, False)]:
            tokenized.clear()
            prompt = " ".join(["one two"] * pairs)
            body = {"prompt": prompt, "tenant": tenant, "max_tokens": 2}
            choices, usage = told(await caller.post(TEXT, body))
            # The answer goes on from the prompt, so it begins with a space.
            assert (choices[0][0], usage["prompt_tokens"]) == (" one two", 2 * pairs)
            assert (sum(map(len, tokenized)) < len(prompt) / 5) == is_cached


async def test_a_hopeless_prompt_is_refused_in_the_schedulers_words(monkeypatch):
    async with serving() as rig, gateway(address(rig)) as caller:
        greeting = hello()
        greeting.model.context_tokens = 32
        rig.attach(greeting)
        await rig.state(lambda model: model.ready)
        bodies = [TRACED | {"prompt": [1] * 33, "max_tokens": most} for most in (None, 5)]
        theirs = [told(await caller.post(TEXT, body)) for body in bodies]
        monkeypatch.setattr(prompts, "_WORTH_REFUSING_TOKENS", 0)
        monkeypatch.delattr(BaseContext, "generate")
        assert [told(await caller.post(TEXT, body)) for body in bodies] == theirs


async def test_a_tokenizer_is_fetched_once_and_a_stale_one_is_never_served(monkeypatch):
    monkeypatch.setattr(catalog, "FRESH_S", 600)
    fetched, fetch = [], AsyncClient.get_tokenizer

    async def counted(client, model, **options):
        fetched.append(model)
        return await fetch(client, model, **options)

    monkeypatch.setattr(AsyncClient, "get_tokenizer", counted)
    async with serving() as rig, gateway(address(rig)) as caller:

        async def answers():
            calls = (caller.post(CHAT, {"messages": HI, "max_tokens": 5}) for _ in range(3))
            return {told(got)[0][0][0] for got in await asyncio.gather(*calls)}

        await rig.worker()
        assert (await answers(), len(fetched)) == ({"user:"}, 1)
        await rig.worker("newer", tokenizer=LOUD)
        assert (await answers(), len(fetched)) == ({"HI!HI"}, 2)


async def test_what_an_old_template_refuses_is_tried_with_the_new_one(monkeypatch):
    monkeypatch.setattr(catalog, "FRESH_S", 600)
    body = {"messages": [{"role": "oracle", "content": "hi"}], "max_tokens": 3}
    async with serving() as rig, gateway(address(rig)) as caller:
        await rig.worker()
        assert "no oracles" in (await caller.post(CHAT, body)).error["message"]
        await rig.worker("newer", tokenizer=LOUD)
        assert told(await caller.post(CHAT, body))[0] == {0: ("HI!", "length")}


@pytest.mark.parametrize("fault", ["cannot be fetched", "cannot be loaded", "is always stale"])
async def test_with_no_good_tokenizer_the_request_goes_as_text(
    caller, scripted, monkeypatch, fault
):
    async def refuse(*_, **__):
        raise BatonError(StatusCode.UNAVAILABLE, "gone")

    if fault == "cannot be fetched":
        monkeypatch.setattr(AsyncClient, "get_tokenizer", refuse)
    elif fault == "cannot be loaded":
        scripted.offer_text("own", "broken", Tokenizer(tokenizer_json="{"))
    call = asyncio.create_task(caller.post(TEXT, {"prompt": "a", "stop": "b"}))
    while (start := await scripted.starts.get()).request.HasField("front_end"):
        assert fault == "is always stale"
        scripted.end(start, StatusCode.FAILED_PRECONDITION)
    assert (start.request.prompt, list(start.request.sampling.stop)) == ("a", ["b"])
    scripted.emit(start, [1], "the scheduler's")
    scripted.end(start)
    assert told(await call)[0] == {0: ("the scheduler's", "stop")}


async def test_work_is_done_as_the_keys_tenant_and_no_more_urgently_than_it_may(
    tmp_path, monkeypatch
):
    shares, tokenize = [], tokenizers.ModelText.tokenize

    async def noted(text, prompt, offer, share, *more):
        shares.append(share)
        return await tokenize(text, prompt, offer, share, *more)

    monkeypatch.setattr(tokenizers.ModelText, "tokenize", noted)
    weights = {"acme": {"weight": 3}, "other": {"weight": 2}}
    async with (
        configured(tmp_path, tenants=weights, **KEYS) as rig,
        gateway(address(rig)) as caller,
    ):
        await rig.worker()
        for key, priority in [("wrong", 0), (ACME, -9), (GLOBEX, None), (KEYS["operator_key"], -9)]:
            body = {"prompt": "a", "tenant": "other", "priority": priority}
            await caller.post(TEXT, body, {"Authorization": f"Bearer {key}"})
    assert shares == [Share("acme", 3, -5), Share("globex", 1, 10), Share("other", 2, -9)]


@pytest.mark.parametrize("through", ["gateway", "scheduler"])
async def test_a_prompt_is_served_while_a_slow_grammar_compiles(monkeypatch, through):
    begun, release = threading.Event(), threading.Event()

    def slow(_):
        begun.set()
        release.wait(30)
        raise grammars.GrammarError("grammar.regex is too big")

    monkeypatch.setattr(grammars, "check", slow)
    if through == "scheduler":
        monkeypatch.setattr(tokenizers.Tokenizers, "find", lambda *_: asyncio.sleep(0))
    async with serving() as rig, gateway(address(rig)) as caller:
        greeting = hello()
        greeting.abilities.grammar = True
        worker = rig.attach(greeting)
        await until(lambda: worker.welcome)
        held = asyncio.create_task(caller.post(TEXT, {"prompt": "a", "regex": "a"}))
        await until(begun.is_set)
        assert (await caller.post(TEXT, {"prompt": "a", "max_tokens": 1})).status == 200
        assert not held.done()
        release.set()
        assert (await held).status == 400


async def test_a_grammar_is_compiled_once_for_all_prompts(monkeypatch, caller, scripted):
    checked = []
    monkeypatch.setattr(grammars, "check", checked.append)
    scripted.offers[0].grammar = scripted.offers[0].parses = True
    body = {"model": "own", "prompt": ["a", "b", "c"], "regex": "a"}
    call = asyncio.create_task(caller.post(TEXT, body))
    for _ in body["prompt"]:
        start = await scripted.accept()
        assert start.request.sampling.grammar.regex == "a"
        scripted.end(start)
    assert ((await call).status, len(checked)) == (200, 1)
