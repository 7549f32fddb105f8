"""Two real vLLM servers: KV goes between them by NixlConnector, chats stay, and one dies."""

import json
from contextlib import closing

import pytest

from baton.adapter.http.sse import EventReader
from baton.v1.common_pb2 import Passthrough
from tests.support.cluster import Cluster
from tests.support.long_chats import Chats, hold
from tests.support.rigs.vllm_cluster import (
    CACHE_WAYS,
    KV_EVENTS,
    MODEL,
    SLOTS,
    add_engine,
    behind_baton,
    chat,
    nixl,
    slowed_after,
    start_vllm,
)
from tests.support.tool_caller import script
from tests.support.tool_caller.interruptions import CALLS, through_gateway

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("vllm"), pytest.mark.timeout(900)]

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """It has no parser, so its replies have the model's text as it is."""
    flags = {"enable_scale_out": True, "kv_transfer_config": nixl("kv_consumer")}
    flags["kv_events_config"] = KV_EVENTS
    with closing(start_vllm(tmp_path_factory.mktemp("second"), **flags)) as server:
        yield server.wait_ready()


def pulled_tokens(server):
    return server.metric("vllm:external_prefix_cache_hits_total")


def text_of(reply):
    if reply.content_type == "application/json":
        return json.loads(reply.data)["choices"][0]["message"]["content"]
    choices = [choice for event in EventReader().feed(reply.data) for choice in event["choices"]]
    return "".join(choice["delta"].get("content", "") for choice in choices)


def passthrough(city, resumable, **fields):
    body = json.dumps(chat(city, **fields)).encode()
    return Passthrough(path=CHAT, body=body, resumable=resumable)


class TestPrefillAndDecode:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory, server, second):
        folder = tmp_path_factory.mktemp("cluster")
        with Cluster(folder) as cluster:
            add_engine(cluster, folder, server, "prefill", role="prefill", max_sequences=SLOTS)
            add_engine(cluster, folder, second, "decode", role="decode", max_sequences=1)
            cluster.add_gateway()
            cluster.wait_ready()
            yield cluster

    def test_one_server_prefills_and_the_other_pulls_the_kv(self, cluster, server, second):
        before = pulled_tokens(second), server.metric("vllm:generation_tokens_total")
        ask = through_gateway(cluster.gateways[0].url, MODEL)
        assert ask(CALLS, "Lima").calls == CALLS.expected("Lima").calls
        assert pulled_tokens(second) - before[0] > 100
        assert server.metric("vllm:generation_tokens_total") - before[1] == 1

    @pytest.mark.parametrize("resumable", [False, True], ids=["passthrough", "resumable"])
    @pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
    def test_a_passthrough_is_handed_off_too(self, cluster, second, stream, resumable):
        before, request = pulled_tokens(second), passthrough("Oslo", resumable, stream=stream)
        tenant = f"{stream}-{resumable}"  # so that nothing is cached
        answer = cluster.client.generate(passthrough=request, tenant=tenant).result()
        assert text_of(answer.reply) == script.written("Oslo", tools=False)
        assert pulled_tokens(second) - before >= answer.usage.prompt_tokens - 1

    def test_a_resumable_stream_is_preempted_and_handed_off_again(self, cluster, second):
        request = passthrough("Cairo", resumable=True, stream=True)

        def start():
            return cluster.client.generate(passthrough=request, priority=10, request_id="victim")

        with slowed_after(second, 40, start) as victim:
            assert cluster.client.generate("Hi", max_tokens=2).result().token_ids
            assert cluster.requests()["victim"].preemptions == 1
        assert text_of(victim.result().reply) == script.written("Cairo", tools=False)


@pytest.mark.parametrize("way", CACHE_WAYS)
def test_chats_get_the_cached_tokens_of_fixed_routing(tmp_path, server, second, way):
    chats, servers = Chats(chats=2 * SLOTS, turns=3, answer_tokens=2), (server, second)
    fixed = hold(chats, [each.url for each in servers], MODEL, at_once=True)
    assert fixed.cached_tokens > fixed.prompt_tokens / 2
    with behind_baton(tmp_path, servers, way, max_sequences=2 * SLOTS) as cluster:
        for at_once in (False, True):
            before = [len(each.steps()) for each in servers]
            got = hold(chats, [cluster.gateways[0].url], MODEL, at_once=at_once)
            # The salt is new each time, so a hit on the last run's blocks would be far above.
            assert 0.95 < got.cached_tokens / fixed.cached_tokens < 1.2
            assert all(len(each.steps()) > n for each, n in zip(servers, before, strict=True))


def test_a_call_goes_on_elsewhere_when_its_server_is_killed(tmp_path, server, second):
    with Cluster(tmp_path) as cluster:
        add_engine(cluster, tmp_path, second, "second")
        cluster.wait_ready()

        def start():
            return cluster.client.generate(**chat(tools=script.TOOLS))

        with slowed_after(second, CALLS.inside[10], start) as stream:
            second.freeze()
            add_engine(cluster, tmp_path, server, "first")
            cluster.wait_ready()
            (request,), before = cluster.requests().values(), len(server.steps())
            second.close()
        answer = stream.result()
    assert request.output_tokens in CALLS.inside
    calls = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    assert calls == script.calls("Paris")
    assert len(server.steps()) - before <= len(answer.token_ids) - request.output_tokens + 2
