"""The plug-in in a real vLLM: first alone, and then as one worker with `baton engine`."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from baton.net import pairing
from tests.support.cluster import Cluster, run_baton, wait_until
from tests.support.rigs.real_events import assert_blocks_are_reported
from tests.support.rigs.secured import WORKER
from tests.support.rigs.vllm_cluster import (
    FEW_STEPS,
    MODEL,
    PARSERS,
    SLOTS,
    add_engine,
    calls_of,
    chat,
    openai_client,
    preempt,
    slowed_after,
    start_vllm,
)
from tests.support.tool_caller import script
from tests.support.tool_caller.interruptions import (
    CALLS,
    Task,
    interrupt,
    through_gateway,
)

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("plugin"), pytest.mark.timeout(900)]

# vLLM lets a model that is forced off its script escape into white space. So the script fits these.
PLAN = script.TOOLS[0]["function"]
STRICT_CALLS = Task([{"type": "function", "function": PLAN | {"strict": True}}, script.TOOLS[1]])
JSON_VALUE = Task(schema=PLAN["parameters"])
# This leaves no escape. The model would write 1, so a 2 shows that the grammar lived to the end.
FORCED = {"structured_outputs": {"regex": r'\s*\{"city": "\w+", "notes": "[^"]*", "version": 2\}'}}
SILENCE_S = 8
LONG = {"max_tokens": 300, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def scheduler(folder):
    with Cluster(folder) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def server(folder, scheduler):
    env = {
        "BATON_SCHEDULER": scheduler.address,
        "BATON_NAME": "plug-in",
        "BATON_WORKER_KEY": WORKER,
    }
    flags = {"scheduler_cls": "baton.vllm.BatonScheduler"} | PARSERS
    with closing(start_vllm(folder / "vllm", env, **flags)) as server:
        yield server.wait_ready()


@pytest.fixture(scope="module")
def cluster(folder, scheduler, server):
    """The plug-in has joined by itself before the adapter starts."""
    wait_until(lambda: scheduler.serving() and names(scheduler) == ["plug-in"], "the plug-in")
    add_engine(scheduler, folder, server, silence_timeout_s=SILENCE_S, worker_key=WORKER)
    scheduler.url = scheduler.add_gateway(pass_tools=True).url
    wait_until(lambda: scheduler.serving() and names(scheduler) == ["vllm"], "the adapter", 150)
    return scheduler


def names(cluster):
    return [worker.name for model in cluster.client.cluster().models for worker in model.workers]


def create(cluster, request_id, **fields):
    headers = {"X-Baton-Priority": "10", "X-Baton-Request-Id": request_id}
    reply = openai_client(cluster.url).chat.completions.create(
        **chat(**fields), extra_headers=headers
    )
    return list(reply) if fields.get("stream") else reply


def take_all_slots(cluster, victim):
    streams = [cluster.client.generate([5, 6, 7], **LONG) for _ in range(SLOTS)]
    for stream in streams:
        stream.read()
    wait_until(lambda: cluster.requests()[victim].state == "swapped", "the eviction")
    return streams


def test_alone_it_preempts_for_vllms_own_clients_and_outlives_the_scheduler(scheduler, server):
    wait_until(lambda: scheduler.serving() and names(scheduler) == ["plug-in"], "the plug-in")
    ask, cities = through_gateway(server.url, MODEL), script.CITIES[:SLOTS]
    with ThreadPoolExecutor(SLOTS) as pool:

        def start():
            return [pool.submit(ask, JSON_VALUE, city) for city in cities]

        with slowed_after(server, JSON_VALUE.inside[30], start) as answers:
            server.ask("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
            (victim,) = (each for each in scheduler.requests().values() if each.preemptions)
            scheduler.scheduler.restart()
        assert victim.output_tokens in JSON_VALUE.inside
        plans = [json.loads(answer.result().text) for answer in answers]
    assert plans == [script.plan(city) for city in cities]


def test_alone_it_refuses_a_bad_label_by_name(server):
    labels = {"vllm_xargs": {"baton_tpot_slo_ms": -1}}
    with pytest.raises(openai.BadRequestError, match="baton_tpot_slo_ms must be a number"):
        openai_client(server.url).chat.completions.create(**chat(), extra_body=labels)


def test_the_pair_is_one_worker_with_vllms_own_limit(cluster):
    (worker,) = cluster.state().workers
    assert (worker.name, worker.max_sequences) == ("vllm", SLOTS)
    status = run_baton("status", "--scheduler", cluster.address).stdout
    assert "vllm" in status and "plug-in" not in status


async def test_the_plug_in_turns_on_kv_events(cluster, server):
    await assert_blocks_are_reported(server.url, WORKER)


@pytest.mark.parametrize("task", [CALLS, STRICT_CALLS, JSON_VALUE], ids=["call", "strict", "json"])
def test_an_urgent_request_cuts_into_a_passthrough_which_goes_on_unchanged(cluster, server, task):
    ask = through_gateway(cluster.url, MODEL)
    cut = interrupt(cluster, server, ask, task, SLOTS, preempt(cluster, server, ask))
    print(cut)
    assert cut.steps_waited <= FEW_STEPS


def test_a_whole_reply_with_two_choices_loses_no_work(cluster, server):
    fields = {"n": 2, "temperature": 0.01, "extra_body": FORCED}
    first = len(server.steps())
    with ThreadPoolExecutor(1) as pool:
        start = lambda: pool.submit(create, cluster, "whole", **fields)  # noqa: E731
        with slowed_after(server, CALLS.inside[10], start) as victim:
            streams = take_all_slots(cluster, "whole")
            wait_until(lambda: all(each.startswith("cmpl") for each in server.steps()[-1]))
            assert not victim.done()
            for stream in streams:
                stream.cancel()
        reply = victim.result()
    plans = [json.loads(choice.message.content) for choice in reply.choices]
    assert plans == [script.plan("Paris", version=2)] * 2
    steps = Counter(each for step in server.steps()[first:] for each in step if "chatcmpl" in each)
    assert len(steps) == 2 and steps.total() <= reply.usage.completion_tokens + 2 * FEW_STEPS
    explained = run_baton("explain", "whole", "--scheduler", cluster.address).stdout
    assert "its engine can evict and resume" in explained


def test_time_spent_evicted_is_not_silence(cluster, server):
    with ThreadPoolExecutor(1) as pool:
        start = lambda: pool.submit(create, cluster, "silent", stream=True, tools=script.TOOLS)  # noqa: E731
        with slowed_after(server, 10, start) as victim:
            streams = take_all_slots(cluster, "silent")
            server.set_step_s(0.5)
            until = len(server.steps()) + 2 * SILENCE_S + 2
            wait_until(
                lambda: len(server.steps()) >= until, "more than the silence that is allowed"
            )
            for stream in streams:
                stream.cancel()
        assert victim.result()[-1].choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("key", ["baton_tenant", pairing.TAG, pairing.CONTROL])
def test_a_caller_cannot_speak_to_the_plug_in(cluster, key):
    with pytest.raises(openai.BadRequestError, match=key):
        create(cluster, key, extra_body={"vllm_xargs": {key: "x"}})


def test_a_control_without_the_workers_key_is_refused(cluster, server):
    xargs = pairing.Control("stranger", 1, []).to_xargs("sk-wrong")
    events = server.fetch("/v1/completions", {"prompt": "Hi", "stream": True, "vllm_xargs": xargs})
    message = json.loads(events.split(b"\n")[0].removeprefix(b"data:"))["error"]["message"]
    assert "BATON_WORKER_KEY" in pairing.Answer.parse(message).refusal


def test_when_the_adapter_hangs_what_it_evicted_ends_and_the_plug_in_serves_alone(cluster, server):
    adapter = cluster.workers["vllm"]
    with ThreadPoolExecutor(1) as pool:
        start = lambda: pool.submit(create, cluster, "left", tools=script.TOOLS)  # noqa: E731
        with slowed_after(server, 10, start) as victim:
            streams = take_all_slots(cluster, "left")
            wait_until(lambda: all(each.startswith("cmpl") for each in server.steps()[-1]))
            adapter.freeze()
        stopped = server.metric("vllm:request_success_total", finished_reason="stop")
        wait_until(lambda: "plug-in" in names(cluster), "the lease to end", 4 * pairing.LEASE_S)
        wait_until(
            lambda: server.metric("vllm:request_success_total", finished_reason="stop") > stopped,
            "the evicted request to end",
        )
        for stream in streams:
            stream.cancel()
        adapter.restart()
        assert calls_of(victim.result().choices[0].message) == script.calls("Paris")
    wait_until(lambda: names(cluster) == ["vllm"], "a new adapter to pair")
