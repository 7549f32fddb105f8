"""A real scheduler, and adapters before mock servers that have prefix caches."""

import json
import random
from contextlib import AsyncExitStack

import pytest

from baton.adapter.cache import subscription
from baton.client import AsyncClient, Passthrough
from baton_cli.local.machine import reserve_port
from scheduler_svc.core import tuning
from scheduler_svc.core.cache.server_cache import ServerCache
from tests.support.fakes.kv_events import CachingSglang, CachingVllm, EngineCache, Publisher
from tests.support.fakes.mock_servers import MODEL
from tests.support.rigs.adapter_rig import Engines
from tests.support.rigs.server_rig import serving, until

SERVERS = {"vllm": (CachingVllm, 32), "sglang": (CachingSglang, 1)}
SYSTEM, QUESTION = 192, 96  # tokens


def text(name, length):
    return "".join(random.Random(name).choices("abcdefgh", k=length))


@pytest.fixture
def heard(monkeypatch):
    """Waits until the scheduler believes its servers' events, and has so many blocks of them."""
    caches, read = {}, ServerCache.read

    def spy(cache, news, now_s):
        read(cache, news, now_s)
        caches[cache] = not news.incomplete

    async def heard(tokens):
        async def look():
            sure = [cache.blocks for cache, complete in caches.items() if complete]
            return sure and 16 * sum(sure) == tokens

        await until(look)

    monkeypatch.setattr(ServerCache, "read", spy)
    monkeypatch.setattr(tuning, "CACHE_NEWS_DELAY_S", 0)
    monkeypatch.setattr(subscription, "RECONNECT_S", 0.01)
    return heard


async def add(cluster, name, form="vllm", publisher=None, **flags):
    kind, block_tokens = SERVERS[form]
    server = kind(EngineCache(form, block_tokens), publisher and await cluster.start(publisher))
    await cluster.add(server, name, **flags)
    if publisher:
        await publisher.subscribed()
    return server


async def send(cluster, prompt, **fields):
    """Returns the tokens that were cached."""
    stream = cluster.client.generate(list(prompt.encode()), max_tokens=1, **fields)
    return (await stream.result()).usage.cached_tokens


async def pass_through(cluster, prompt):
    turns = [prompt[at : at + QUESTION] for at in range(0, len(prompt), QUESTION)]
    messages = [{"role": "user", "content": each} for each in turns]
    body = json.dumps({"messages": messages, "model": MODEL, "max_tokens": 1}).encode()
    request = Passthrough("/v1/chat/completions", body, prompt_tokens=len(body) // 4)
    await cluster.client.generate(passthrough=request).result()


async def store_unasked(server, prompt, salt=""):
    await server.publisher.publish(server.cache.store(prompt.encode(), salt))


@pytest.mark.parametrize("way", ["vllm", "sglang", "guess", "passthrough"])
async def test_chats_with_one_system_prompt_spread_and_then_stay(cluster, way):
    form = way if way in SERVERS else "vllm"
    servers = [await add(cluster, n, form, Publisher() if way == form else None) for n in "ab"]
    chats, ask = [text("system", SYSTEM)] * 4, pass_through if way == "passthrough" else send
    for turn in range(3):
        for number in random.Random(turn).sample(range(4), 4):
            chats[number] += text(f"{number} {turn}", QUESTION)
            await ask(cluster, chats[number])
    assert [len(server.calls) for server in servers] == [6, 6]
    computed = sum(len(each.cache.blocks) * each.cache.block_tokens for each in servers)
    assert 0 <= computed - (2 * SYSTEM + 12 * QUESTION) < 32  # the rest is the adapters' trials


async def test_a_new_system_prompt_spreads_though_the_servers_have_been_equally_busy(cluster):
    servers = [await add(cluster, name) for name in "ab"]
    for number in range(12):
        await send(cluster, text(number // 4, SYSTEM) + text(f"question {number}", QUESTION))
        if number % 4 == 3:
            assert len(servers[0].calls) == len(servers[1].calls)


@pytest.mark.parametrize("form", SERVERS)
async def test_events_lead_to_a_prefix_that_no_guess_could_and_away_from_a_lost_one(
    cluster, heard, form
):
    servers = [await add(cluster, name, form, Publisher(replay_steps=10)) for name in "ab"]
    prompt = text(1, 320)
    await send(cluster, prompt)
    await send(cluster, text(2, 32))  # which tells the other server's adapter the seed
    first, other = sorted(servers, key=lambda each: -each.cache.cached_tokens(prompt.encode()))
    await first.publisher.publish(first.cache.evict(prompt.encode()))
    await store_unasked(other, prompt[:160])
    await heard(160 + 32)
    assert await send(cluster, prompt) == 160


async def test_a_group_is_neither_led_to_anothers_prefix_nor_hits_it(cluster, heard):
    servers = [await add(cluster, name, publisher=Publisher()) for name in "ab"]
    prompt = text(1, 321)
    assert await send(cluster, prompt, tenant="ours") == 0
    await heard(320)
    assert await send(cluster, prompt, tenant="theirs") == 0
    assert [len(server.calls) for server in servers] == [1, 1]
    assert await send(cluster, prompt) == 0
    assert await send(cluster, prompt, tenant="ours") == 320


async def test_an_adapter_that_starts_late_learns_the_cache_by_replay(cluster, heard):
    server = CachingVllm(EngineCache(), await cluster.start(Publisher(replay_steps=10)))
    await store_unasked(server, text(1, 320))
    await cluster.add(server)
    await send(cluster, text(2, 32))
    await heard(320 + 32)


async def test_a_server_that_restarts_has_lost_its_blocks(cluster, heard):
    server = await add(cluster, "a", publisher=Publisher(replay_steps=10))
    await send(cluster, text(1, 320))
    await heard(320)
    await server.publisher.stop()
    server.cache.clear()
    server.publisher.start()
    await send(cluster, text(2, 64))
    await heard(64)


async def test_a_new_scheduler_hears_the_whole_cache_before_any_request(heard):
    port = reserve_port("127.0.0.1", 0)
    async with AsyncExitStack() as stack:
        async with serving(port=port) as rig, AsyncClient(f"127.0.0.1:{port}") as client:
            cluster = Engines(rig, client, stack)
            await add(cluster, "a", publisher=Publisher())
            stack.push_async_callback(cluster.close)
            await send(cluster, text(1, 320))
            await heard(320)
        await heard(0)
        async with serving(port=port):
            await heard(320)


async def test_the_flag_names_events_of_which_the_server_says_nothing(cluster, heard):
    publisher = await cluster.start(Publisher())
    server = await add(cluster, "a", kv_events=(publisher.endpoint,))
    await publisher.subscribed()
    server.publisher = publisher
    await send(cluster, text(1, 320))
    await heard(320)
