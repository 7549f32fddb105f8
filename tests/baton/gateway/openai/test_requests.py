"""What reaches the scheduler, and what is refused before it."""

import asyncio
import gzip
import json

import pytest

from baton.gateway import ApiSettings
from baton.gateway.http import limits
from baton.v1.common_pb2 import Sampling
from baton.v1.scheduler_pb2 import ModelOffer
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway


async def sent(caller, scheduler, path, body, headers=None, count=1):
    """The Start of each request that a body makes."""
    call = asyncio.create_task(caller.post(path, body, headers))
    starts = [await scheduler.accept() for _ in range(count)]
    for start in starts:
        scheduler.end(start)
    assert (await call).status == 200
    return starts if count > 1 else starts[0]


async def test_each_field_reaches_the_scheduler(caller, scheduler):
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 0, "ignore_eos": True}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5}
    sampling |= {"stop": ["a", "b"], "stop_token_ids": [7]}
    own = {"model": "own", "priority": 3, "tenant": "t", "ttft_slo_ms": 50, "tpot_slo_ms": 5}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    chat = [{"role": "developer", "content": "be brief"}, {"role": "user", "content": parts}]
    rest = {"max_completion_tokens": 9, "max_tokens": 1, "logprobs": True, "top_logprobs": 2}
    body = sampling | own | rest | {"messages": chat, "request_id": "mine"}
    start = await sent(caller, scheduler, CHAT, body, {"Authorization": "bearer sk-1"})
    request = start.request
    assert request.sampling == Sampling(**sampling, max_tokens=9, logprobs=2)
    assert {name: getattr(request, name) for name in own} == own
    assert [(m.role, m.content) for m in request.messages] == [
        ("system", "be brief"),
        ("user", "one\ntwo"),
    ]
    assert (start.api_key, request.request_id) == ("sk-1", "mine")


async def test_the_defaults_are_those_of_openai(caller, scheduler):
    for path, body, expected in [
        (CHAT, {"messages": HI}, {}),
        (TEXT, {"prompt": "a"}, {"max_tokens": 16}),
        (TEXT, {"prompt": "a", "max_tokens": None, "top_k": -1, "stop": ""}, {}),
        (TEXT, {"prompt": "a", "max_tokens": 2.0, "top_p": 0}, {"max_tokens": 2, "top_k": 1}),
    ]:
        request = (await sent(caller, scheduler, path, body)).request
        request.sampling.ClearField("seed")
        assert request.sampling == Sampling(temperature=1, **expected)
        assert not request.HasField("priority")


async def test_what_cannot_change_the_answer_is_let_through(caller, scheduler):
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    neutral |= {"logit_bias": {}, "user": "u", "metadata": {"a": "b"}, "anything": None}
    neutral |= {"length_penalty": 1.0, "include_stop_str_in_output": False}
    echoed = {"role": "assistant", "content": "x", "refusal": None, "annotations": []}
    start = await sent(caller, scheduler, CHAT, {"model": "served", "messages": [echoed]} | neutral)
    assert len(start.request.messages) == 1


async def test_each_prompt_gets_n_choices_with_seeds_of_their_own(caller, scheduler):
    body = {"prompt": [[1, 2], "b"], "n": 2, "seed": 2**63 - 1, "request_id": "r"}
    requests = [start.request for start in await sent(caller, scheduler, TEXT, body, count=4)]
    assert [(r.request_id, r.prompt or list(r.prompt_token_ids)) for r in requests] == [
        ("r", [1, 2]),
        ("r-1", [1, 2]),
        ("r-2", "b"),
        ("r-3", "b"),
    ]
    assert [r.sampling.seed for r in requests] == [2**63 - 1, -(2**63)] * 2


async def test_a_header_wins_over_the_body_and_a_priority_over_a_tier(caller, scheduler):
    for body, header, expected in [
        ({"service_tier": "flex"}, "", 10),
        ({"service_tier": "priority"}, "", -10),
        ({"service_tier": "flex", "priority": 0}, "", 0),
        ({"priority": 1}, "-2", -2),
    ]:
        headers = {"X-Baton-Priority": header, "X-Baton-Tenant": "t", "X-Baton-TTFT-SLO-Ms": "2.5"}
        request = (await sent(caller, scheduler, TEXT, {"prompt": "a"} | body, headers)).request
        assert (request.priority, request.tenant, request.ttft_slo_ms) == (expected, "t", 2.5)


def test_tiers_follow_the_direction_of_priorities_unless_they_are_set():
    tiers = ApiSettings(higher_priority_first=True, flex_priority=0).tier_priorities()
    assert (tiers["fast"], tiers["flex"], tiers["auto"]) == (10, 0, None)


async def test_what_the_workers_cannot_do_is_refused_by_name(caller, scheduler):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for path, body, param in [
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
        (CHAT, {"reasoning_effort": "none"}, "reasoning_effort"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"messages": [*HI, image]}, "messages[1].content[0].image_url"),
        (CHAT, {"messages": [{"role": "tool", "content": "1"}]}, "messages[0].role"),
        (CHAT, {"messages": [HI[0] | {"name": "x"}]}, "messages[0].name"),
        (CHAT, {"model": "bare"}, "messages"),
        (TEXT, {"echo": True}, "echo"),
        (TEXT, {"suffix": "}"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"model": "bare"}, "prompt"),
        (TEXT, {"model": "bare", "prompt": [1], "logprobs": 0}, "logprobs"),
        (TEXT, {"model": "bare", "prompt": [1], "presence_penalty": 1}, "presence_penalty"),
    ]:
        usual = {"messages": HI} if path == CHAT else {"prompt": "a"}
        got = await caller.post(path, usual | body)
        assert (got.status, got.error["code"]) == (400, "unsupported_parameter"), body
        assert got.error["param"] == param and param in got.error["message"]
    assert scheduler.starts.empty()


async def test_a_request_sent_to_the_wrong_place_is_told_the_right_one(caller, scheduler):
    scheduler.offers.append(ModelOffer(name="plug-in", context_tokens=8192, ready=True))
    for path, body, advice in [
        (CHAT, {"model": "own", "prompt": "a"}, "prompt belongs to /v1/completions"),
        (TEXT, {"model": "own", "messages": HI}, "messages belongs to /v1/chat/completions"),
        (CHAT, {"model": "plug-in", "messages": HI}, "only at their own API"),
    ]:
        got = await caller.post(path, body)
        assert got.status == 400 and advice in got.error["message"]


async def test_a_malformed_field_is_named(caller, scheduler):
    for path, name, values in [
        (
            TEXT,
            "prompt",
            [None, "", [], [""], [[]], [1, "a"], [True], [1.5], {}, [2**40], "\ud800"],
        ),
        (TEXT, "n", [0, 1025, True, "2", 1.5]),
        (TEXT, "max_tokens", [0, -1, 2**31, []]),
        (TEXT, "temperature", ["1", True, float("nan"), 10**400]),
        (TEXT, "stop", [1, [1], {}]),
        (TEXT, "stop_token_ids", [1, ["a"]]),
        (TEXT, "logprobs", [21, True]),
        (TEXT, "stream", ["true", 1]),
        (TEXT, "stream_options", [True]),
        (TEXT, "seed", [2**63]),
        (TEXT, "model", [1, [], "\ud800"]),
        (TEXT, "priority", [0.5, 2**31]),
        (TEXT, "service_tier", ["gold", []]),
        (TEXT, "request_id", ["a\r\nb: c", "é", "x" * 201]),
        (CHAT, "messages", [None, [], "hi", ["hi"], [{}], [{"role": "user"}]]),
        (CHAT, "messages", [[{"role": "user", "content": [{"type": "text"}]}]]),
        (CHAT, "top_logprobs", [1]),
    ]:
        for value in values:
            usual = {"messages": HI} if path == CHAT else {"prompt": "a"}
            got = await caller.post(path, usual | {name: value})
            assert got.status == 400 and got.error["message"].startswith(name), (name, value)
    got = await caller.post(TEXT, {"prompt": "a"}, {"X-Baton-Priority": "high"})
    assert got.error["message"] == "X-Baton-Priority must be a number"
    assert scheduler.starts.empty()


async def test_a_body_that_is_no_json_object_is_refused_with_the_cause(caller):
    for data, cause in [
        (b"", "is not JSON"),
        (b'{"prompt": "a",\n}', "line 2, column 1"),
        (b'{"prompt": "\xe9"}', "not UTF-8 at byte 12"),
        (b"[]", "must be a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
    ]:
        got = await caller.post(TEXT, data)
        assert (got.status, got.error["code"]) == (400, "invalid_json")
        assert cause in got.error["message"]


async def test_a_body_reads_the_same_however_it_was_saved_or_sent(caller, scheduler):
    text = '{\r\n"prompt": "é"}\r\n'
    bodies = [(text.encode(encoding), None) for encoding in ("utf-8-sig", "utf-16")]
    for data, headers in [*bodies, (gzip.compress(text.encode()), {"Content-Encoding": "gzip"})]:
        assert (await sent(caller, scheduler, TEXT, data, headers)).request.prompt == "é"


async def test_a_body_is_limited_however_it_comes(scheduler):
    large = json.dumps({"prompt": "x" * 2**20}).encode()

    async def chunked():
        yield large

    async with gateway(scheduler.address, max_body_mib=1) as caller:
        for body, headers in [
            (chunked(), None),
            (gzip.compress(large), {"Content-Encoding": "gzip"}),
            ({"prompt": "x" * 2**12, "n": 2**9}, None),
            ({"prompt": ["x"] * 2**9, "stop": ["x" * 2**10] * 4}, None),
            ({"prompt": ["x"] * 2**9, "tenant": "x" * 2**12}, None),
            (b"{}", {"Content-Length": str(2**21)}),
        ]:
            got = await caller.post(TEXT, body, headers)
            assert got.status == 413 and "--max-body-mib of 1" in got.error["message"]


async def test_choices_count_towards_a_full_gateway_however_short_they_are(caller, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESERVED_BYTES", 8 * limits.CHOICE_BYTES)
    assert (await caller.post(TEXT, {"prompt": "a", "n": 10})).status == 429


@pytest.mark.parametrize("limit", ["requests", "bytes"])
async def test_a_full_gateway_says_429_until_a_request_ends(scheduler, monkeypatch, limit):
    if limit == "bytes":
        monkeypatch.setattr(limits, "MAX_RESERVED_BYTES", 20)
    most = 1 if limit == "requests" else 9
    async with gateway(scheduler.address, max_open_requests=most) as caller:
        first = asyncio.create_task(caller.post(TEXT, {"prompt": "a"}))
        start = await scheduler.accept()
        got = await caller.post(TEXT, {"prompt": "b"})
        assert (got.status, got.headers["Retry-After"]) == (429, "1")
        scheduler.end(start)
        await first
        assert (await sent(caller, scheduler, TEXT, {"prompt": "c"})).request.prompt == "c"
