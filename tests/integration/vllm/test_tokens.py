"""Chats with tools run as tokens on a real vLLM, with Baton's parser or with the server's."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import pytest

from baton.client import BatonError
from baton.v1.common_pb2 import Passthrough
from tests.support.cluster import Cluster, run_baton
from tests.support.rigs.vllm_cluster import (
    FEW_STEPS,
    MODEL,
    SLOTS,
    add_engine,
    calls_of,
    chat,
    openai_client,
    preempt,
    slowed_after,
)
from tests.support.tool_caller import script
from tests.support.tool_caller.interruptions import CALLS, interrupt, kill, through_gateway

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("vllm"), pytest.mark.timeout(900)]

CHAT = "/v1/chat/completions"
PARSERS = ["baton", "server"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, server):
    folder = tmp_path_factory.mktemp("cluster")
    with Cluster(folder) as cluster:
        add_engine(cluster, folder, server, max_sequences=SLOTS)
        cluster.urls = {p: cluster.add_gateway(pass_tools=p == "server").url for p in PARSERS}
        cluster.wait_ready()
        yield cluster


def derenders(server):
    return server.log().count(f"{CHAT}/derender")


@pytest.mark.parametrize("parser", PARSERS)
def test_an_urgent_request_cuts_into_a_call_which_goes_on_unchanged(cluster, server, parser):
    ask, before = through_gateway(cluster.urls[parser], MODEL), derenders(server)
    cut = interrupt(cluster, server, ask, CALLS, SLOTS, preempt(cluster, server, ask))
    print(cut, derenders(server) - before)
    assert cut.steps_waited <= FEW_STEPS
    assert (derenders(server) > before) == (parser == "server")


@pytest.mark.parametrize("part", ["worker", "scheduler"])
def test_calls_go_on_unchanged_when_a_part_is_killed(cluster, server, part):
    asks = [through_gateway(cluster.urls[parser], MODEL) for parser in PARSERS]

    def ask(task, city):
        """One answer has each parser."""
        return asks[script.CITIES.index(city)](task, city)

    victim = cluster.workers["vllm"] if part == "worker" else cluster.scheduler
    print(interrupt(cluster, server, ask, CALLS, SLOTS, kill(victim)))


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_a_resumed_reply_has_one_id_and_the_servers_own_usage(cluster, server, stream):
    request = chat(tools=script.TOOLS)
    direct = openai_client(server.url).chat.completions.create(**request)
    create = openai_client(cluster.urls["server"]).chat.completions.create

    def read():
        fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        headers = {"X-Baton-Priority": "10", "X-Baton-Request-Id": f"victim-{stream}"}
        reply = create(**request, **fields, extra_headers=headers)
        return list(reply) if stream else [reply]

    written = server.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        with slowed_after(server, CALLS.inside[10], lambda: pool.submit(read)) as victim:
            urgent = [cluster.client.generate("Hi", max_tokens=4, ignore_eos=True) for _ in "ab"]
            assert [len(each.result().token_ids) for each in urgent] == [4, 4]
            state = cluster.requests()[f"victim-{stream}"]
        assert state.preemptions == 1 and state.output_tokens in CALLS.inside
        events = victim.result()
    assert len({event.id for event in events}) == 1
    counts = ("prompt_tokens", "completion_tokens", "total_tokens", "completion_tokens_details")
    assert events[-1].usage.model_dump(include=counts) == direct.usage.model_dump(include=counts)
    choices = [choice for event in events for choice in event.choices]
    assert [c.finish_reason for c in choices if c.finish_reason] == ["tool_calls"]
    if stream:
        ids = [call.id for c in choices for call in c.delta.tool_calls or () if call.id]
        assert len(set(ids)) == len(ids) == 2
        assert [c.delta.role for c in choices if c.delta.role] == ["assistant"]
    else:
        assert calls_of(choices[0].message) == calls_of(direct.choices[0].message)
    # So the answer did not start again.
    written = server.metric("vllm:generation_tokens_total") - written
    assert written <= direct.usage.completion_tokens + 8 + FEW_STEPS
    assert (
        "renders and parses"
        in run_baton("explain", f"victim-{stream}", "--scheduler", cluster.address).stdout
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": script.STRICT_TOOLS}, "a strict tool"),
        ({"tools": script.TOOLS, "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_grammar_is_refused_as_resumable_and_served_by_the_gateway(cluster, fields, cause):
    body = chat(max_tokens=2, **fields)
    request = Passthrough(path=CHAT, body=json.dumps(body).encode(), resumable=True)
    with pytest.raises(BatonError, match=f"a passthrough with {cause} is not resumable"):
        cluster.client.generate(passthrough=request).result()
    reply = openai_client(cluster.urls["server"]).chat.completions.create(**body)
    assert reply.usage.completion_tokens == 2


def test_anthropics_api_reads_the_calls_that_the_server_parsed(cluster, server):
    tools = [
        {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]}
        for tool in script.TOOLS
    ]
    before = derenders(server)
    body, headers = json.dumps(chat(tools=tools)).encode(), {"Content-Type": "application/json"}
    with urlopen(Request(f"{cluster.urls['server']}/v1/messages", body, headers)) as reply:
        blocks = json.load(reply)["content"]
    calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    assert (calls, derenders(server) - before) == (script.calls("Paris"), 1)


def test_the_servers_own_refusal_reaches_the_caller(cluster):
    body = json.dumps(chat(temperature=-1)).encode()
    request = Passthrough(path=CHAT, body=body, resumable=True)
    reply = cluster.client.generate(passthrough=request).result().reply
    assert reply.status == 400 and b"temperature" in reply.data


@pytest.mark.parametrize("way", ["tokens", "resumable", "passthrough"])
def test_usage_is_the_servers_and_tenants_share_no_cached_prefix(cluster, server, way):
    messages = [{"role": "user", "content": f"{way} " + "Q7" * 100}]  # a token for each byte
    body = chat(messages=messages, max_tokens=1)
    request = Passthrough(path=CHAT, body=json.dumps(body).encode(), resumable=way == "resumable")
    options = (
        {"messages": messages, "max_tokens": 1} if way == "tokens" else {"passthrough": request}
    )

    def usage(tenant):
        return cluster.client.generate(tenant=tenant, **options).result().usage

    first, again, other = usage("a"), usage("a"), usage("b")
    prompt_tokens = server.ask(CHAT, body)["usage"]["prompt_tokens"]
    assert prompt_tokens > 2 * len(request.body) // 4  # which would be the estimate
    assert {first.prompt_tokens, again.prompt_tokens, other.prompt_tokens} == {prompt_tokens}
    cached = (first.cached_tokens, again.cached_tokens, other.cached_tokens)
    assert cached == (0, (prompt_tokens - 1) // 32 * 32, 0)


def test_sampling_fields_mean_what_they_do_in_a_direct_call(cluster, server):
    sampling = {"temperature": 2, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 7}
    sampling |= {"presence_penalty": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}
    answer = cluster.client.generate([5, 6, 7], logit_bias={9: 5}, **sampling).result()
    fields = {"prompt": [5, 6, 7], "logit_bias": {"9": 5}, "return_token_ids": True}
    (direct,) = server.ask("/v1/completions", sampling | fields)["choices"]
    assert answer.token_ids == direct["token_ids"]
    chosen = [entry.chosen.logprob for entry in answer.logprobs]
    assert chosen == pytest.approx(direct["logprobs"]["token_logprobs"], abs=1e-3)
