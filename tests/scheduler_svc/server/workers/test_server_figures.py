"""What the scheduler tells an attached server, and what it believes of it."""

import json
import logging

import aiohttp
import pytest
from grpc import StatusCode
from prometheus_client.parser import text_string_to_metric_families

from baton.client import AsyncClient
from baton.v1 import common_pb2, insight_pb2, scheduler_pb2
from baton.v1 import worker_pb2 as pb
from baton.v1.insight_pb2_grpc import InsightServiceStub
from scheduler_svc.core.settings import TenantSettings
from tests.support.fakes.echo_worker import hello
from tests.support.fakes.scripted_server import Server
from tests.support.rigs.secured import ACME, KEYS, configured
from tests.support.rigs.server_rig import ask, serving, until

CHAT = {"path": "/v1/chat/completions", "body": b"{}"}
STREAM = {"status": 200, "content_type": "text/event-stream"}
WHOLE = {"status": 200, "content_type": "application/json"}
FINISHED, RELEASED = pb.UPDATE_KIND_FINISHED, pb.UPDATE_KIND_RELEASED


async def metrics(rig):
    url = f"http://127.0.0.1:{rig.http_port}/metrics"
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        families = text_string_to_metric_families(await response.text())
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


async def story(rig, request_id):
    request = insight_pb2.ExplainRequest(request_id=request_id)
    (found,) = (await InsightServiceStub(rig.channel()).Explain(request)).stories
    return found


def finish(server, attempt, head, **figures):
    piece = {"attempt": attempt, "reply": {"data": b"x", **head}, "output_tokens": 7}
    cached = {attempt: figures.pop("cached_tokens", 0)}
    ended = [pb.Update(attempt=attempt, kind=FINISHED)]
    server.say(relayed=[piece | figures], cached_tokens=cached, updates=ended)


@pytest.mark.parametrize("estimate", [1262, 5000])
async def test_usage_and_counters_have_the_server_s_figures_and_not_the_estimate(estimate):
    async with serving() as rig:
        server, many = await Server.join(rig, passthrough=True), rig.many()
        handle = await many.open(ask(passthrough=CHAT | {"prompt_tokens": estimate}))
        attempt = (await server.order("place")).attempt
        server.relay(attempt, b"first", **STREAM)
        await rig.state(lambda model: model.requests[0].output_tokens)
        finish(server, attempt, {}, prompt_tokens=3000, cached_tokens=2048)
        usage = (await many.result(handle)).ended.usage
        totals = await metrics(rig)
    assert (usage.prompt_tokens, usage.cached_tokens) == (3000, 2048)
    assert totals["baton_prompt_tokens_total"] == 3000
    assert totals["baton_cached_tokens_total"] == 2048
    assert totals["baton_prefilled_tokens_total"] == 3000 - 2048


async def test_a_quota_is_charged_what_the_server_says():
    async with serving(tenants={"a": TenantSettings(kv_quota_tokens=4000)}) as rig:
        server, many = await Server.join(rig, passthrough=True), rig.many()
        request = ask(passthrough=CHAT | {"prompt_tokens": 1262}, max_tokens=10, tenant="a")
        await many.open(request)
        attempt = (await server.order("place")).attempt
        server.say(relayed=[{"attempt": attempt, "reply": STREAM, "prompt_tokens": 3000}])
        await rig.state(lambda model: model.workers[0].kv_blocks_used * 16 >= 3000)
        await many.open(request)
        await rig.state(lambda model: "quota" in model.requests[-1].reason)


async def test_a_reply_that_is_not_streamed_has_no_ttft_or_tpot_and_is_recorded(tmp_path):
    path = tmp_path / "trace.jsonl"
    async with serving(record_trace=str(path)) as rig:
        server, many = await Server.join(rig, passthrough=True), rig.many()
        handle = await many.open(ask(passthrough=CHAT, request_id="r", ttft_slo_ms=0.001))
        finish(server, (await server.order("place")).attempt, WHOLE, prompt_tokens=50)
        await many.result(handle)
        summary, totals = (await story(rig, "r")).summary, await metrics(rig)
    assert not (summary.HasField("ttft_ms") or summary.HasField("tpot_ms") or summary.missed)
    assert totals["baton_request_seconds_count"] == 1
    assert not totals["baton_ttft_seconds_count"] + totals["baton_tpot_seconds_count"]
    line = json.loads(path.read_text())
    assert (line["input_length"], line["output_length"]) == (50, 7)


async def test_a_lower_limit_brings_back_those_that_wait_inside_the_server():
    async with serving() as rig:
        server, many = await Server.join(rig, slots=4), rig.many()
        await many.start(*[ask("a", priority=10)] * 4)
        attempts = [(await server.order("place")).attempt for _ in range(4)]
        server.say(attempts=attempts[2:], token_ids=b"xy", max_sequences=2)
        assert {await server.order("release") for _ in range(2)} == set(attempts[:2])
        for attempt in attempts[:2]:
            server.end(attempt, RELEASED)
        model = await rig.state(lambda model: model.workers[0].sequences == 2)
        assert (model.workers[0].max_sequences, model.waiting) == (2, 2)
        await many.start(ask("urgent"))
        assert await server.order("release") in attempts[2:]


async def test_salts_keep_groups_and_callers_apart_and_do_not_name_them():
    tenants = {name: TenantSettings(cache_group="team") for name in "ab"}
    async with serving(tenants=tenants) as rig:
        server, many = await Server.join(rig, slots=8, passthrough=True), rig.many()
        salts = []
        for request in (
            ask("x", tenant="a"),
            ask(passthrough=CHAT, tenant="b"),
            ask("x", tenant="c"),
            ask("x", tenant="a", cache_salt="mine"),
            ask("x", tenant="c", cache_salt="mine"),
        ):
            await many.open(request)
            salts.append((await server.order("place")).cache_salt)
        await many.open(ask("x"))
        assert not (await server.order("place")).cache_salt
    assert salts[0] == salts[1] and len(set(salts)) == 4
    assert all(len(bytes.fromhex(salt)) == 32 for salt in salts)


async def test_a_caller_s_salt_keeps_its_prompt_apart_on_baton_s_own_workers():
    async with serving() as rig:
        greeting = hello()
        greeting.abilities.prefix_cache = True
        rig.attach(greeting)
        many, cached = rig.many(), []
        for salt in ("one", "two", "", "one"):
            answer = await many.run(ask("x" * 100, max_tokens=1, cache_salt=salt))
            cached.append(answer.ended.usage.cached_tokens)
    assert cached == [0, 0, 0, 96]


@pytest.mark.parametrize(("shared_cache", "told"), [(False, 2), (True, 0)])
async def test_a_tenant_with_a_key_is_not_told_of_hits_in_a_shared_cache(
    tmp_path, shared_cache, told
):
    async with configured(tmp_path, **KEYS) as rig:
        server = await Server.join(rig, shared_cache=shared_cache)
        stream = rig.client(ACME).generate("abc", max_tokens=1)
        place = await server.order("place")
        server.say(attempts=[place.attempt], token_ids=b"x", cached_tokens={place.attempt: 2})
        assert (await stream.result()).usage.cached_tokens == told
        assert place.hide_cached_tokens == shared_cache


async def test_a_server_is_told_whether_the_seed_is_the_caller_s_own():
    async with serving() as rig, AsyncClient(f"127.0.0.1:{rig.port}") as client:
        server, streams = await Server.join(rig), []
        for seed in (None, 7):
            streams.append(client.generate("abc", seed=seed))
            assert (await server.order("place")).any_seed == (seed is None)


@pytest.mark.parametrize(
    ("abilities", "passthrough", "way"),
    [
        ({}, None, "it runs as tokens, so"),
        ({}, {}, "which is pinned once it has output (because of response_format)"),
        ({}, {"whole": True}, "which starts again if it is preempted"),
        ({"evict": True}, {}, "that its engine can evict and resume"),
        ({"renders": True}, {"resumable": True}, "as tokens that its server renders and parses"),
    ],
)
async def test_an_explanation_says_which_way_a_request_took(abilities, passthrough, way):
    async with serving() as rig:
        server = await Server.join(rig, passthrough=True, **abilities)
        given = {"prompt": "a"}
        if passthrough is not None:
            given = {"passthrough": CHAT | passthrough | {"reason": "response_format"}}
        await rig.many().open(ask(request_id="r", **given))
        await server.order("place")
        assert any(way in line.text for line in (await story(rig, "r")).lines)


async def test_the_cluster_and_the_log_say_how_much_is_pinned_and_why(caplog):
    caplog.set_level(logging.INFO)
    async with serving() as rig:
        await Server.join(rig, passthrough=True)
        reasons = ("an image", "tools", "tools")
        await rig.many().start(ask("a"), *(ask(passthrough=CHAT | {"reason": r}) for r in reasons))
        (worker,) = (await rig.state(lambda model: model.running == 4)).workers
        await until(lambda: "3 of the 4 slots of echo are pinned" in caplog.text)
    assert (worker.pinned_sequences, worker.pinned_reasons) == (3, ["tools", "an image"])
    assert 0 < worker.pinned_kv_blocks < worker.kv_blocks_used


async def test_an_evicted_reply_may_go_on_arriving_and_even_end():
    async with serving() as rig:
        server, many = await Server.join(rig, slots=1, passthrough=True, evict=True), rig.many()
        handle = await many.open(ask(passthrough=CHAT, priority=10, request_id="victim"))
        attempt = (await server.order("place")).attempt
        server.relay(attempt, b"a", **STREAM)
        await rig.reach("victim", "decoding")
        await many.open(ask("urgent"))
        assert await server.order("swap_out") == attempt
        server.end(attempt, pb.UPDATE_KIND_SWAPPED_OUT)
        await server.order("place")
        finish(server, attempt, {}, prompt_tokens=40)
        answer = await many.result(handle)
        lines = [line.text for line in (await story(rig, "victim")).lines]
    assert (answer.code, answer.ended.usage.preemptions) == (StatusCode.OK, 1)
    assert any("it was evicted" in line for line in lines)


async def test_a_rendered_reply_goes_on_from_its_tokens_on_another_server_and_scheduler():
    def say(server, attempt, data, *token_ids):
        reply = {"data": data, "token_ids": token_ids, **STREAM}
        server.say(relayed=[{"attempt": attempt, "reply": reply, "output_tokens": token_ids[-1]}])

    async with serving() as one, serving() as two:
        first = await Server.join(one, "e0", passthrough=True, renders=True)
        clients = [AsyncClient(f"127.0.0.1:{rig.port}") for rig in (one, two)]
        async with clients[0], clients[1]:
            stream = clients[0].generate(passthrough=common_pb2.Passthrough(**CHAT, resumable=True))
            say(first, (await first.order("place")).attempt, b"a", 1, 2)
            await stream.read()
            second = await Server.join(one, "e1", passthrough=True, renders=True)
            first.worker.call.cancel()
            place = await second.order("place")
            assert (place.token_ids, place.sampling.seed) == ([1, 2], stream.seed)
            say(second, place.attempt, b"b", 3)
            await stream.read()

            third = await Server.join(two, passthrough=True, renders=True)
            stream.move_to(clients[1])
            place = await third.order("place")
            assert (place.token_ids, stream.weights) == ([1, 2, 3], "v1")
            say(third, place.attempt, b"c", 4)
            third.end(place.attempt, FINISHED)
            answer = await stream.result()
    assert (answer.reply.data, answer.usage.output_tokens) == (b"abc", 4)


async def test_a_rendered_reply_is_not_ended_by_the_estimate_of_its_prompt():
    async with serving() as rig:
        server, many = await Server.join(rig, passthrough=True, renders=True), rig.many()
        model = await rig.state(lambda model: model.workers)
        (worker,) = model.workers
        longest = min(model.context_tokens, worker.kv_blocks * worker.block_tokens)
        given = CHAT | {"resumable": True, "prompt_tokens": longest - 2}
        await many.open(ask(passthrough=given, resume={"token_ids": [1, 2]}))
        assert (await server.order("place")).token_ids == [1, 2]


async def test_the_tokens_of_a_resumed_reply_count_against_the_queue_s_limit():
    async with serving(max_waiting_tokens=1500) as rig:
        server, many = await Server.join(rig, slots=1, passthrough=True, renders=True), rig.many()
        await many.open(ask("first"))
        await server.order("place")
        request = ask(passthrough=CHAT | {"resumable": True}, resume={"token_ids": [1] * 1000})
        await many.open(request)
        assert (await many.run(request)).code is StatusCode.RESOURCE_EXHAUSTED


async def test_a_stream_cannot_pass_for_a_whole_reply_and_so_pin_the_room_that_is_kept():
    async with serving() as rig:
        server, many = await Server.join(rig, passthrough=True), rig.many()
        handle = await many.open(ask(passthrough=CHAT | {"whole": True}))
        server.relay(attempt := (await server.order("place")).attempt, b"a", **STREAM)
        answer = await many.result(handle)
        assert await server.order("release") == attempt
    assert answer.code is StatusCode.INVALID_ARGUMENT
    assert "passthrough.whole" in answer.ended.message


async def test_a_server_of_embeddings_gets_only_those_and_the_urgent_first():
    embed = {"path": "/v1/embeddings", "body": b"{}"}
    async with serving() as rig:
        server, many = await Server.join(rig, slots=1, embeddings=True, no_tokens=True), rig.many()
        (offer,) = (await rig.stub.ListModels(scheduler_pb2.ListModelsRequest())).models
        assert offer.ready and offer.embeddings and not (offer.passthrough or offer.tokens)
        assert "takes a passthrough" in (await many.run(ask(passthrough=CHAT))).ended.message
        await many.start(*(ask(passthrough=embed, priority=p, request_id=f"{p}") for p in (9, 0)))
        for expected in "09":
            place = await server.order("place")
            assert place.request_id == expected
            finish(server, place.attempt, WHOLE)
