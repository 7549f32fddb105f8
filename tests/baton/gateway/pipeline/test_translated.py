"""An API that is translated to Chat Completions gets parts back, whichever way it went."""

import json
from functools import partial

import pytest
from aiohttp import web

from baton.gateway import app
from baton.gateway.http.errors import invalid
from baton.gateway.http.sse import event
from baton.gateway.pipeline.api import Api, Serializer, Translation
from tests.support.fakes.echo_worker import BYTES
from tests.support.rigs.gateway_rig import HI
from tests.support.rigs.scripted_calls import ADD, STRICT_ADD, exchange, sent

PATH, COUNT = "/v1/test", "/v1/test/count"
PASSED = {"model": "engine", "messages": HI, "tools": [STRICT_ADD]}


def translate(body, offer):
    if "stray" in body:
        raise invalid("messages", "belongs to another API")
    flags = {name: body.get(name, False) for name in ("fit_max_tokens", "truncates")}
    return Translation({name: body[name] for name in body if name not in flags}, **flags)


def shown(part):
    if isinstance(part, str | tuple):
        return part
    return {"id": part.id, "name": part.name, "arguments": json.loads(part.arguments_json)}


class Outcomes(Serializer):
    def __init__(self, args):
        pass

    def full_response(self, outcomes):
        (one,) = outcomes
        usage = one.usage
        counts = [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens]
        return {"said": [[*map(shown, one.parts)], one.finish_reason, one.stop, counts]}

    def first_event(self, index, prompt_tokens):
        return ""

    def part_events(self, index, parts, logprobs):
        return "".join(event(shown(part)) for part in parts)

    def last_event(self, index, outcome):
        return event(self.full_response([outcome]))


@pytest.fixture(autouse=True)
def with_the_api(monkeypatch):
    api = Api(translate=translate, serializer=Outcomes, field_names={"messages": "input"})

    def routes(pipeline, middleware):
        async def count(context):
            return context.json(await pipeline.count_tokens(context, api))

        answer = partial(pipeline.answer, api=api)
        return [web.post(PATH, middleware.wrap(answer)), web.post(COUNT, middleware.wrap(count))]

    monkeypatch.setattr(app, "_APIS", (routes,))


def chunk(delta, **more):
    return event({"choices": [{"delta": delta, **more}]}).encode()


def calling(index, arguments, **first):
    function = {"arguments": arguments} | ({"name": "add"} if first else {})
    return chunk({"tool_calls": [{"index": index, "function": function, **first}]})


USAGE = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 3}}
CALLS = [{"id": f"c{a}", "name": "add", "arguments": {"a": a}} for a in (0, 1)]
SAID = [[["hm"], "Süre", *CALLS], "tool_calls", None, [9, 3, 4]]


@pytest.mark.parametrize("size", [1, 50, 10_000])
async def test_a_servers_stream_is_read_wherever_it_is_cut(caller, current, size):
    events = [
        b": ping\r\n\r\n",
        chunk({"role": "assistant", "reasoning": "hm"}),
        'data:{"choices":[{"delta":{"content":"Süre"}}]}\r\n\r\n'.encode(),
        *(calling(index, '{"a":', id=f"c{index}") for index in (0, 1)),
        *(calling(index, f"{index}}}") for index in (0, 1)),
        chunk({}, finish_reason="stop"),
        event({"choices": [], "usage": USAGE}).encode() + b"data: [DONE]\n\n",
    ]
    data = b"".join(events)
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    request, got = await exchange(caller, current, PASSED | {"stream": True}, pieces, path=PATH)
    assert json.loads(request.passthrough.body)["stream_options"] == {"include_usage": True}
    assert got.events == [*SAID[0], {"said": SAID}]


async def test_a_servers_whole_reply_reads_the_same(caller, current):
    calls = [
        {"id": f"c{a}", "function": {"name": "add", "arguments": f'{{"a":{a}}}'}} for a in (0, 1)
    ]
    message = {"content": "Süre", "reasoning_content": "hm", "tool_calls": calls}
    reply = {"choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": USAGE}
    assert (await exchange(caller, current, PASSED, reply, path=PATH))[1].json["said"] == SAID


async def test_a_servers_cut_off_call_is_text_and_its_stop_string_is_kept(caller, current):
    pieces = [calling(0, '{"a":', id="c"), chunk({}, finish_reason="stop", stop_reason="1")]
    _, got = await exchange(caller, current, PASSED | {"stream": True}, pieces, path=PATH)
    assert got.events[-1]["said"][:3] == [['{"name": "add", "arguments": {"a":'], "stop", "1"]


async def test_a_servers_failure_never_looks_like_an_answer(caller, current):
    too_long = {"error": {"message": "This model's maximum context length is 8 tokens."}}
    for reply, status, expected in [
        (too_long, 400, (400, "context_length_exceeded")),
        (b"overloaded", 503, (503, "server_reply")),
        (b"<html>", 200, (502, "bad_reply")),
        ({"choices": [{"message": {"content": 1}}]}, 200, (502, "bad_reply")),
        ([chunk({"content": "half"})], 200, (502, "answer_lost")),
        ([event({"error": {"message": "died"}}).encode()], 200, (502, "server_reply")),
    ]:
        _, got = await exchange(caller, current, PASSED, reply, path=PATH, status=status)
        assert (got.status, got.error["code"]) == expected


async def test_the_pipelines_errors_have_the_apis_names_and_its_own_are_left(caller, current):
    image = {"role": "user", "content": [{"type": "image_url"}]}
    for body, start, param in [
        ({"messages": [image]}, "image_url in input is not supported", "input"),
        ({"messages": []}, "input must be a list", "input"),
        ({"stray": 1}, "messages belongs", "messages"),
    ]:
        error = (await caller.post(PATH, {"model": "own"} | body)).error
        assert error["message"].startswith(start) and error["param"] == param


async def test_tokens_are_counted_even_beyond_the_context(caller, current):
    current.offer_text("engine", "digest", BYTES)
    long = {"messages": [{"role": "user", "content": "x" * 10_000}]}
    exact = long | {"model": "engine", "response_format": {"type": "json_object"}}
    assert (await caller.post(COUNT, exact)).json == len("user:;") + 10_000
    assert 2500 < (await caller.post(COUNT, long | {"model": "own", "tools": [ADD]})).json < 2600
    assert (await caller.post(COUNT, long | {"model": "unknown"})).status == 404
    assert current.starts.empty()


async def test_the_fewest_old_turns_are_dropped_for_the_prompt_to_fit(caller, current):
    current.offer_text("own", "digest", BYTES)
    turns = [
        {"role": role, "content": c * 1000} for c in "abcdef" for role in ("user", "assistant")
    ]
    messages = [{"role": "system", "content": "S"}, *turns, *HI]
    body = {"model": "own", "messages": messages, "truncates": True, "max_tokens": 3000}
    prompt = (await sent(caller, current, body, PATH)).packed_prompt[::4].decode()
    assert prompt.startswith("system:S;user:eee") and prompt.endswith("fff;user:hi;")


async def test_max_tokens_is_lowered_to_what_fits_and_never_raised(caller, current):
    current.offer_text("own", "digest", BYTES)
    fit = {"messages": [{"role": "user", "content": "x" * 6000}], "fit_max_tokens": True}
    for way, asked, least, most in [
        ({"model": "own"}, 2000, 2000, 2000),
        ({"model": "own"}, 3000, 0, 0),
        (PASSED, 2000, 2000, 2000),
        (PASSED, 7000, 6000, 6200),
        (PASSED, 32_000, 0, 0),
    ]:
        body = way | fit | {"max_tokens": asked}
        request, _ = await exchange(caller, current, body, path=PATH)
        assert least <= request.sampling.max_tokens <= most
