"""What the scheduler and its callers learn of an engine's work."""

import json

import pytest

from baton.client import AsyncClient, BatonError
from baton.workload.reading import read_trace
from scheduler_svc.server.settings import ApiKey
from tests.support.fakes import mock_servers as mock
from tests.support.observability import scrape
from tests.support.rigs.adapter_rig import chat, engines
from tests.support.rigs.server_rig import until

KINDS = [mock.Vllm, mock.Sglang, mock.Llama]


async def metrics_after(cluster, requests):
    async def look():
        now = await scrape(cluster.rig)
        return now.sum("baton_requests_total") == requests and now

    return await until(look)


@pytest.mark.parametrize("kind", KINDS)
async def test_cached_tokens_are_the_servers(cluster, kind):
    server = await cluster.add(kind())
    server.cached = 3
    streams = [
        cluster.client.generate("hello", max_tokens=1),
        cluster.client.generate("hello", max_tokens=4),
        cluster.client.generate(passthrough=chat()),
        cluster.client.generate(passthrough=chat(stream=True)),
    ]
    assert [(await each.result()).usage.cached_tokens for each in streams] == [3] * 4


@pytest.mark.parametrize("kind", KINDS[:2])
async def test_tenants_and_callers_salts_are_kept_apart_in_the_servers_cache(cluster, kind):
    server = await cluster.add(kind())

    async def salt(**request):
        await cluster.client.generate(**request).result()
        return server.calls[-1].body["cache_salt"]

    tokens = {"prompt": "go", "max_tokens": 1}
    first = await salt(**tokens, tenant="a")
    assert first == await salt(**tokens, tenant="a") == await salt(passthrough=chat(), tenant="a")
    others = [
        await salt(**tokens, tenant="b"),
        await salt(**tokens, tenant="a", cache_salt="own"),
        await salt(passthrough=chat(cache_salt="other"), tenant="a"),
        await salt(passthrough=chat(cache_salt=first), tenant="b"),
        await salt(passthrough=chat(cache_salt=first)),
    ]
    assert len({first, *others}) == 6


async def test_counters_take_the_servers_count_of_a_prompt_and_not_the_estimate(cluster):
    server = await cluster.add(mock.Vllm(), context_tokens=4096)
    server.cached = 16
    for stream in (False, True):
        request = chat("x" * 3000, stream=stream)._replace(prompt_tokens=1262)
        await cluster.client.generate(passthrough=request).result()
    now = await metrics_after(cluster, requests=2)
    assert (now.sum("baton_prompt_tokens_total"), now.sum("baton_cached_tokens_total")) == (
        6000,
        32,
    )


async def test_a_reply_that_is_not_streamed_has_no_ttft_and_no_tpot(cluster):
    await cluster.add(mock.Vllm())
    for requests, stream in enumerate((False, True), 1):
        await cluster.client.generate(passthrough=chat(stream=stream)).result()
        now = await metrics_after(cluster, requests)
        assert now.sum("baton_request_seconds_count") == requests
        assert now.sum("baton_ttft_seconds_count") == stream >= now.sum("baton_tpot_seconds_count")


async def test_an_error_after_output_is_counted_as_a_failure(cluster):
    server = await cluster.add(mock.Vllm())
    server.failures = [mock.streams(server, {"choices": [{"text": "a"}]}, {"error": {"code": 500}})]
    with pytest.raises(BatonError):
        await cluster.client.generate(passthrough=chat(stream=True)).result()
    now = await metrics_after(cluster, requests=1)
    assert now.sum("baton_requests_total", status="internal") == 1


async def test_passthroughs_are_recorded_with_the_servers_lengths(tmp_path):
    path = tmp_path / "traffic.jsonl"
    async with engines(record_trace=str(path)) as cluster:
        await cluster.add(mock.Vllm())
        for stream in (False, True):
            request = chat("hello", stream=stream)
            await cluster.client.generate(passthrough=request, priority=3).result()
    rows = [(row.input_length, row.output_length, row.priority) for row in read_trace(path)]
    assert rows == [(5, 6, 3)] * 2


@pytest.mark.parametrize(("kind", "told"), [(mock.Vllm, 3), (mock.Llama, 0)])
async def test_a_tenant_with_a_key_is_not_told_of_hits_in_a_shared_cache(kind, told):
    key = "t" * 32
    keys = {"api_keys": (ApiKey(key=key, tenant="acme"),), "worker_key": "w" * 32}
    async with engines(**keys) as cluster:
        server = await cluster.start(kind())
        server.cached = 3
        cluster.adapt(server.url, worker_key=keys["worker_key"])
        async with AsyncClient(f"127.0.0.1:{cluster.rig.port}", api_key=key) as client:
            await until(client.list_models)
            tokens = await client.generate("hello", max_tokens=2).result()
            relayed = await client.generate(passthrough=chat()).result()
    reply = json.loads(relayed.reply.data)
    assert tokens.usage.cached_tokens == relayed.usage.cached_tokens == told
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == told
    assert "timings" not in reply
