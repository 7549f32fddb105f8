"""A request takes the first way that applies: tokens, a resumable passthrough, or a plain one."""

import asyncio
import json

from grpc import StatusCode

from baton.v1.scheduler_pb2 import ModelOffer
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.echo_worker import BYTES
from tests.support.rigs.adapter_rig import engines
from tests.support.rigs.cells_rig import address
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.scripted_calls import ADD, STRICT_ADD, exchange, sent

EMBEDDINGS = "/v1/embeddings"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
RESULT = [{"role": "tool", "content": "3", "tool_call_id": "c"}]
TOOLS = {"tools": [ADD]}


async def way_of(caller, scheduler, model, fields):
    request = await sent(caller, scheduler, {"model": model, "messages": HI} | fields)
    if not request.HasField("passthrough"):
        return "tokens"
    return "resumable" if request.passthrough.resumable else "plain", request.passthrough.reason


async def test_the_way_follows_from_the_request_and_the_offer(caller, current):
    for model, fields, expected in [
        ("own", {"tools": [STRICT_ADD], "tool_choice": "required"}, "tokens"),
        ("toolless", TOOLS | {"tool_choice": "none"}, "tokens"),
        ("engine", TOOLS | {"messages": RESULT, "n": 1}, "tokens"),
        ("engine", {"tools": [STRICT_ADD], "tool_choice": "none"}, "tokens"),
        ("engine", {"tools": [STRICT_ADD]}, ("plain", "tools.function.strict")),
        ("engine", TOOLS | {"tool_choice": "required"}, ("plain", "tool_choice")),
        ("engine", {"response_format": {"type": "json_object"}}, ("plain", "response_format")),
        ("engine", {"messages": IMAGE}, ("plain", "messages.content.image_url")),
        ("engine", {"vllm_xargs": {"a": 1}}, ("plain", "vllm_xargs")),
        ("engine", {"my secret\n": 1}, ("plain", "an unknown field")),
        ("engine", {"tools": [{"type": "web_search"}]}, ("plain", "tools.type")),
        ("renders", {}, "tokens"),
        ("renders", TOOLS | {"priority": 1, "tenant": "t"}, ("resumable", "tools")),
        ("renders", {"messages": RESULT}, ("resumable", "messages.role=tool")),
        ("renders", TOOLS | {"n": 2}, ("plain", "tools")),
        ("renders", TOOLS | {"tool_choice": "required"}, ("plain", "tool_choice")),
        ("renders", {"tools": [STRICT_ADD]}, ("plain", "tools.function.strict")),
        ("renders", {"guided_regex": "a"}, ("plain", "guided_regex")),
        ("renders", {"messages": IMAGE}, ("plain", "messages.content.image_url")),
        ("lora", {}, ("plain", "an adapter")),
    ]:
        assert await way_of(caller, current, model, fields) == expected, (model, fields)


async def test_a_flag_leaves_tools_to_a_server_where_there_is_one(current):
    async with gateway(current.address, pass_tools=True) as caller:
        assert await way_of(caller, current, "engine", TOOLS) == ("plain", "tools")
        assert (await way_of(caller, current, "engine", {"messages": RESULT}))[0] == "plain"
        assert await way_of(caller, current, "engine", {"min_p": 0.1}) == "tokens"
        assert await way_of(caller, current, "own", TOOLS) == "tokens"


async def test_a_released_scheduler_is_sent_nothing_that_it_would_drop(caller, scheduler):
    for fields in (TOOLS, {"cache_salt": "s"}, {"min_p": 0.1}, {"reasoning_effort": "low"}):
        assert await way_of(caller, scheduler, "served", fields) == ("plain", *fields)
    assert (await sent(caller, scheduler, {"model": "own", "messages": HI})).messages


async def test_a_passthrough_says_whether_it_streams_and_has_the_callers_salt(caller, current):
    for stream in (False, True):
        body = {"model": "lora", "messages": HI, "stream": stream, "cache_salt": "mine"}
        request = await sent(caller, current, body | {"seed": 7})
        assert (request.sampling.seed, request.any_seed) == (7, False)
        assert (request.passthrough.whole, request.cache_salt) == (not stream, "mine")


async def test_tools_that_the_template_has_no_place_for_are_refused_with_advice(caller, current):
    got = await caller.post(CHAT, {"model": "toolless", "messages": HI} | TOOLS)
    assert (got.status, got.error["param"]) == (400, "tools")
    assert "no place for tools" in got.error["message"]
    assert "--chat-template" in got.error["message"]


async def test_a_chat_that_the_template_rejects_is_left_to_the_server(caller, current):
    current.offer_text("engine", "digest", BYTES)
    oracle = {"model": "engine", "messages": [{"role": "oracle", "content": "x"}]}
    assert (await caller.post(CHAT, oracle)).status == 400
    request = await sent(caller, current, oracle | {"reasoning_effort": "low"})
    assert request.passthrough.reason == "reasoning_effort"


async def test_a_chat_that_waits_for_the_first_worker_takes_the_way_it_offers(caller, current):
    current.offer_text("own", "digest", BYTES)  # so the scheduler says who the caller is
    body = {"model": "late", "messages": HI, "tools": [STRICT_ADD]}
    call = asyncio.create_task(caller.post(CHAT, body))
    first = await current.accept()
    assert first.request.chat.tools
    current.offers.append(ModelOffer(name="late", passthrough=True, parses=True))
    current.end(first, StatusCode.INVALID_ARGUMENT)
    again = await current.accept()
    current.reply(again, b"{}", status=200)
    current.end(again)
    assert (await call).status == 200 and json.loads(again.request.passthrough.body) == body


async def test_embeddings_are_queued_like_any_request_and_come_back_intact(caller, current):
    theirs = {"model": "embedder", "input": ["four" * 50, "four" * 50], "dimensions": 2}
    reply = {"data": [{"embedding": [0.5, 1.0]}]}
    body = theirs | {"priority": -3, "tenant": "t"}
    request, got = await exchange(caller, current, body, reply, path=EMBEDDINGS)
    passed = request.passthrough
    assert (passed.path, json.loads(passed.body), passed.whole) == (EMBEDDINGS, theirs, True)
    assert (request.priority, request.tenant, passed.prompt_tokens) == (-3, "t", 102)
    assert (got.json, got.headers["X-Request-Id"]) == (reply, request.request_id)


async def test_a_model_of_the_other_kind_is_refused_with_the_right_route(caller, current):
    for path, body, advice in [
        (CHAT, {"model": "embedder", "messages": HI}, "call /v1/embeddings"),
        (TEXT, {"model": "embedder", "prompt": [1]}, "call /v1/embeddings"),
        (EMBEDDINGS, {"model": "own", "input": "a"}, "makes no embeddings"),
        (EMBEDDINGS, {"model": "embedder", "input": []}, "input must be"),
    ]:
        got = await caller.post(path, body)
        assert got.status == 400 and advice in got.error["message"]


async def test_an_engine_gets_what_it_may_and_its_refusal_names_the_field():
    async with engines() as cluster, gateway(address(cluster.rig)) as caller:
        await cluster.add(mock.Sglang())
        body = {"messages": HI, "max_tokens": 2}
        assert (await caller.post(CHAT, body | {"top_a": 0.1})).status == 200
        for name, fields in [
            ("lora_path", {"lora_path": "other"}),
            ("vllm_xargs.baton_tenant", {"vllm_xargs": {"baton_tenant": "other"}}),
        ]:
            for stream in (False, True):
                got = await caller.post(CHAT, body | fields | {"stream": stream})
                assert got.status == 400 and name in got.error["message"]
