"""What an operator sees of the cache's tiers, with real workers."""

import random
import re

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.collector import Collector
from tests.support.commands import baton
from tests.support.contest import get
from tests.support.observability import Scrape

pytestmark = pytest.mark.slow

PROMPT_TOKENS = 1500
FLAGS = {"toy_step_ms": 20, "batch_tokens": 256, "host_cache_gib": 0.1}


def turn(cluster, session_id, prompt):
    options = {"session_id": session_id, "max_tokens": 4, "ignore_eos": True}
    return cluster.client.generate(prompt, **options).result()


def prompts(count):
    return [random.Random(seed).choices(range(200), k=PROMPT_TOKENS) for seed in range(count)]


def look(cluster, *words):
    return baton(*words, f"--scheduler={cluster.address}")


def metrics(cluster):
    return Scrape(get(f"{cluster.http_url}/metrics").decode())


def sources(collector, answer):
    def root():
        return [span for span in collector.spans[answer.trace_id] if span.name == "baton.request"]

    attributes = collector.wait_until(root)[0].attributes
    return {name[12:]: value for name, value in attributes.items() if "baton.cache." in name}


def test_a_turn_from_host_memory_shows_in_every_view(tmp_path):
    with Collector() as collector, Cluster(tmp_path, env=collector.env) as cluster:
        cluster.add("decode", "w", mixed=True, kv_tokens=2048, **FLAGS)
        cluster.wait_ready()
        mine, other = prompts(2)
        first = turn(cluster, "mine", mine)
        wait_until(lambda: metrics(cluster).sum("baton_cache_moved_bytes_total", route="save"))
        turn(cluster, "other", other)
        second = turn(cluster, "mine", mine + [7] * 40)
        found, now = sources(collector, second), metrics(cluster)
        told = look(cluster, "explain", "--session=mine").out
        screen, status = look(cluster, "top").out, look(cluster, "status").out
        (activity,) = look(cluster, "top", "--json").json()["activity"]["models"]
        worker = cluster.state().workers[0]
        assert sources(collector, first)["miss"] == "first_turn"

    host, device = found["host_tokens"], found["device_tokens"]
    assert host > 900 and host + device == second.usage.cached_tokens and "miss" not in found
    assert host + device + found["computed_tokens"] == PROMPT_TOKENS + 40
    assert now.sum("baton_cache_hit_tokens_total", tier="host") == host
    assert now.sum("baton_cache_hit_tokens_total") == now.sum("baton_cached_tokens_total")
    loaded = now.sum("baton_cache_moved_bytes_total", route="load")
    assert loaded == host * worker.kv_bytes_per_token == activity["total_cache"]["load_bytes"]
    assert (
        now.sum("baton_cache_misses_total", reason="first_turn") == now.sum("baton_sessions") == 2
    )
    assert now.sum("baton_cache_tokens", tier="host") > PROMPT_TOKENS
    assert now.sum("baton_cache_capacity_tokens", tier="device") == 2048
    assert told.count("session mine") == 2 and "no earlier turn is known" in told
    assert f"{host:,} came from host memory" in told
    assert f"{host + device:,} of {2 * PROMPT_TOKENS + 40:,} prompt tokens were cached" in told
    capacity = f"/ {worker.host_cache_blocks * worker.block_tokens:,}"
    assert re.search(rf"host +[1-9][\d.]+% +[\d,]+ {capacity} +[\d.]+ .B +[\d.]+ .B", screen), (
        screen
    )
    assert capacity in status and "2 sessions" in status


def test_a_prefix_that_was_pulled_names_its_source(tmp_path):
    with Collector() as collector, Cluster(tmp_path, env=collector.env, lending=False) as cluster:
        old = cluster.add("prefill", "old", **FLAGS)
        cluster.add("decode", "d", **FLAGS)
        cluster.wait_ready()
        (prompt,) = prompts(1)
        turn(cluster, "s", prompt)
        old.stop()
        cluster.add("prefill", "new", **FLAGS)
        wait_until(lambda: {each.name for each in cluster.state().workers} == {"d", "new"})
        second = turn(cluster, "s", prompt + [7] * 40)
        found, now = sources(collector, second), metrics(cluster)
        told = look(cluster, "explain", second.request_id).out

    pulled = found["pulled_tokens"]
    assert pulled == second.usage.cached_tokens > 1400 and found["pulled_from"] == ["d"]
    assert now.sum("baton_cache_hit_tokens_total", tier="remote") == pulled
    assert now.sum("baton_cache_moved_bytes_total", route="pull") > 0
    assert f"{pulled:,} came from d" in told
