"""Chats with tools over gRPC, whose answers the scheduler parses."""

import json

import pytest
from grpc import StatusCode

from baton.client import AsyncClient, BatonError, FrontEnd, ToolCall
from baton.text import grammars
from baton.v1 import scheduler_pb2 as pb
from baton.v1 import worker_pb2
from tests.support.fakes.echo_worker import EOS, hello
from tests.support.fakes.scripted_server import Server
from tests.support.rigs.server_rig import ask, serving, until

TOKENIZER = worker_pb2.Tokenizer(
    chat_template="{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.reasoning }}"
    "{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %};{% endfor %}",
    tool_format="hermes",
    reasoning_format="think",
)
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
HI = [{"role": "user", "content": "hi"}]
CHAT = {"messages": HI, "tools": [{"name": "add"}]}
ANSWER = (
    "<think>Hm, é.</think>Sure, ü."
    '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
).encode()


async def join(rig, **abilities):
    greeting = hello(tokenizer=TOKENIZER)
    greeting.abilities.CopyFrom(worker_pb2.Abilities(self_paced=True, **abilities))
    worker = rig.attach(greeting, tokenizer=TOKENIZER, steps=0)
    await until(lambda: worker.welcome)
    return Server(worker)


async def next_place(server, known=0):
    await until(lambda: len(server.worker.places) > known)
    return server.worker.places[known]


def write(server, place, tokens):
    server.say(attempts=[place.attempt] * len(tokens), token_ids=tokens)


def joined(responses):
    calls = [call for response in responses for call in response.tool_calls]
    return "".join(r.reasoning for r in responses), "".join(r.text for r in responses), calls


async def test_an_answer_comes_as_reasoning_text_and_calls_and_can_be_sent_back():
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        server = await join(rig)
        stream = client.generate(messages=HI, tools=[ADD])
        place, pieces = await next_place(server), []
        for token in (*ANSWER, EOS):
            write(server, place, [token])
            pieces.append(await stream.read())
        answer = await stream.result()
        result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "3"}
        stream = client.generate(messages=[*HI, answer.message, result], tools=[ADD])
        await stream.accepted()
        prompt = bytes(list((await next_place(server, 1)).token_ids)).decode()
    assert (answer.reasoning, answer.text) == ("Hm, é.", "Sure, ü.")
    assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == [
        ("add", {"a": 1}),
        ("add", {"a": 2}),
    ]
    assert "".join(piece.reasoning for piece in pieces) == answer.reasoning
    assert [call for piece in pieces for call in piece.tool_calls] == answer.tool_calls
    assert {len(piece) for piece in pieces} == {4} and type(answer.tool_calls[0]) is ToolCall
    assert '{"a": 2}' in prompt and "Hm, é." in prompt and answer.tool_calls[0].id in prompt


async def test_a_resume_from_any_token_gives_the_rest_once():
    async with serving() as rig:
        server = await join(rig)
        call = rig.stub.Generate(ask(chat=CHAT, request_id="r"))
        place, whole = await next_place(server), []
        await call.read()
        for token in (*ANSWER, EOS):
            write(server, place, [token])
            whole.append(await call.read())
        for known, cut in enumerate(range(1, len(ANSWER), 3), 1):
            reasoning, text, calls = joined(whole[: cut - cut % 2])  # it may lag its tokens
            resume = pb.Resume(token_ids=ANSWER[:cut], tool_calls=len(calls))
            resume.text_bytes, resume.reasoning_bytes = len(text.encode()), len(reasoning.encode())
            call = rig.stub.Generate(ask(chat=CHAT, request_id="r", resume=resume))
            write(server, await next_place(server, known), [*ANSWER[cut:], EOS])
            rest = [response async for response in call]
            assert joined(whole[: cut - cut % 2] + rest) == joined(whole), cut


@pytest.mark.parametrize("last", [[EOS], list(b"<tool_")])
async def test_a_resume_after_the_last_token_gives_only_what_is_missing(last):
    tokens = [*ANSWER, *last]
    request = {"chat": CHAT, "request_id": "r", "max_tokens": len(tokens)}
    async with serving() as rig:
        server = await join(rig)
        call = rig.stub.Generate(ask(**request))
        write(server, await next_place(server), tokens)
        reasoning, text, calls = joined([response async for response in call])
        resume = pb.Resume(token_ids=tokens, reasoning_bytes=2, text_bytes=1, tool_calls=1)
        rest = [response async for response in rig.stub.Generate(ask(**request, resume=resume))]
    assert joined(rest) == (reasoning[2:], text[1:], calls[1:])


async def test_a_call_that_is_cut_off_comes_back_as_text():
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        server, begun = await join(rig), b'<tool_call>{"name": "ad'
        stream = client.generate(messages=HI, tools=[ADD], max_tokens=len(begun))
        write(server, await next_place(server), begun)
        answer = await stream.result()
    assert (answer.text, answer.tool_calls, answer.finish_reason) == (begun.decode(), (), "length")


async def test_plain_messages_are_answered_as_text_alone():
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        server = await join(rig)
        stream = client.generate(messages=HI)
        write(server, await next_place(server), [*ANSWER, EOS])
        assert (await stream.result()).text == ANSWER.decode()


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"messages": HI, "tools": [ADD], "tool_choice": "required"}, "lark"),
        ({"messages": HI, "tools": [ADD], "tool_choice": ADD}, "lark"),
        ({"prompt": "a", "json_schema": {"type": "object"}}, "json_schema"),
        ({"prompt": [1], "regex": "a+"}, "regex"),
        ({"prompt": "a", "choices": ["yes", "no"]}, "choices"),
    ],
)
async def test_a_grammar_reaches_only_a_worker_that_applies_it(options, kind):
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        await join(rig)
        with pytest.raises(BatonError, match="no worker of this model takes a grammar"):
            await client.generate(**options).result()
        server = await join(rig, grammar=True)
        async with client.generate(**options):
            assert (await next_place(server)).sampling.grammar.WhichOneof("kind") == kind


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt": [1], "regex": "("}, "regex"),
        ({"prompt": "a", "json_schema": {"type": "thing"}}, "thing"),
        ({"prompt": "a", "json_schema": {"a": {1}}}, "json_schema cannot be written as JSON"),
        ({"prompt": "a", "regex": "a", "choices": ["a"]}, "only one of regex and choices"),
        ({"prompt": "a", "tools": [ADD]}, "tools needs messages"),
        ({"messages": HI, "tools": [ADD, {}]}, "tools[1] must be"),
        ({"messages": HI, "tools": [ADD], "tool_choice": "any"}, "tool_choice must be"),
        ({"messages": HI, "tools": [ADD], "tool_choice": {"name": "sub"}}, "'sub'"),
        ({"prompt": "a", "min_p": 2}, "sampling.min_p must be from 0 to 1"),
        ({"prompt": "a", "logit_bias": {1: 101}}, "sampling.logit_bias[1]"),
        ({"prompt": "a", "logit_bias": {999: 1}}, "sampling.logit_bias has 999"),
        ({"prompt": "a", "logit_bias": {"1": 1}}, "logit_bias must be a dict from token ids"),
    ],
)
async def test_a_bad_option_is_named(options, named):
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        await join(rig, grammar=True, logit_filters=True)
        with pytest.raises(BatonError) as caught:
            await client.generate(**options).result()
    assert caught.value.code is StatusCode.INVALID_ARGUMENT and named in caught.value.message


async def test_a_front_end_s_grammar_is_checked_too_and_once_for_each_tenant(monkeypatch):
    checked, check = [], grammars.check
    monkeypatch.setattr(grammars, "check", lambda grammar: (checked.append(1), check(grammar)))
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        await join(rig, grammar=True)
        front_end = FrontEnd((await client.list_models())[0].text_digest)
        for _ in range(2):
            with pytest.raises(BatonError, match="regex cannot be compiled"):
                await client.generate([1], front_end=front_end, regex="(").accepted()
        for tenant, checks in (("a", 3), ("a", 3), ("b", 4)):
            await client.generate([1], front_end=front_end, regex="a+", tenant=tenant).accepted()
            assert len(checked) == checks


async def test_what_plain_messages_would_drop_is_refused():
    async with serving() as rig:
        await join(rig)
        answer = await rig.many().run(ask(messages=[{"role": "tool", "tool_call_id": "a"}]))
    assert "send the conversation as chat" in answer.ended.message
