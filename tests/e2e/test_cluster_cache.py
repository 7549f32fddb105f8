"""One cache across real toy processes. A wrong or stale block would change the toy's answer."""

import json
import random

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.contest import get
from tests.support.observability import Scrape
from tests.support.rigs.tiers_rig import gib
from worker_runtime.toy import reference_answer

PROMPT_TOKENS, ANSWER_TOKENS = 320, 65
# A token takes a millisecond, so that even on a loaded machine a copy beats computing again.
PROFILE = {
    "version": 1,
    "costs": dict.fromkeys(["compute_ms", "compute_token_ms", "decode_ms"], 0)
    | {"memory_ms": 0.1, "memory_token_ms": 1, "context_token_ms": 0, "pair_ms": 0},
    "kv_bytes_per_token": 8,
    "context_tokens": 32_768,
    "link_gb_s": 1,
    "host_gib": 1,
    "message_ms": 0.25,
}


class Rig:
    def __init__(self, cluster, profile):
        self.cluster, self._profile, self._rng = cluster, profile, random.Random(0)

    def add(self, *roles, **flags):
        """Each has room for two turns on its device."""
        flags = {"kv_tokens": 1024, "host_cache_gib": gib(512), "host_swap_gib": 0} | flags
        workers = [self.cluster.add(role, profile=self._profile, **flags) for role in roles]
        self.cluster.wait_ready()
        return workers

    def prompt(self, tokens=PROMPT_TOKENS):
        return self._rng.choices(range(256), k=tokens)

    def send(self, prompt, **options):
        options = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True} | options
        return self.cluster.client.generate(prompt, **options)

    def check(self, prompt, stream, weights=""):
        """Returns the tokens that were cached, and the next turn's prompt."""
        answer = stream.result()
        expected = reference_answer(prompt, ANSWER_TOKENS, ignore_eos=True, weights=weights)
        assert answer.token_ids == expected
        return answer.usage.cached_tokens, [*prompt, *expected, *self.prompt(15)]

    def turn(self, prompt, weights="", **options):
        self.cluster.wait_idle()
        return self.check(prompt, self.send(prompt, **options), weights)

    def declined_copies(self):
        found = Scrape(get(f"{self.cluster.http_url}/metrics").decode())
        misses = found.of("baton_cache_misses_total", reason="slower_to_copy")
        return sum(sample.value for sample in misses)

    def push_off_devices(self):
        wait_until(lambda: any(w.host_cached_blocks for w in self.cluster.state().workers))
        for _ in range(3):
            self.turn(self.prompt())


@pytest.fixture
def rig(tmp_path):
    (profile := tmp_path / "profile.json").write_text(json.dumps(PROFILE))
    tenants = {"tenants": {name: {"cache_group": "team"} for name in ("ann", "bob")}}
    (config := tmp_path / "config.yaml").write_text(json.dumps(tenants))
    with Cluster(tmp_path, lending=False, config=config) as cluster:
        yield Rig(cluster, profile)


@pytest.mark.parametrize("transport", ["auto", pytest.param("grpc", marks=pytest.mark.slow)])
def test_the_next_turn_finds_the_answer_though_another_worker_prefills_it(rig, transport):
    rig.add("prefill", "decode", kv_transport=transport, host_cache_gib=0)
    cold, second = rig.turn(rig.prompt())
    warm, third = rig.turn(second)
    assert (cold, warm) == (0, 320 + 64)
    # On a loaded machine that pull may have taken longer than computing, which rules out the next.
    assert (rig.turn(third)[0], rig.declined_copies()) in [(400 + 64, 0), (400, 1)]


@pytest.mark.slow
def test_a_prefix_that_left_the_device_comes_from_the_host_also_under_a_new_scheduler(rig):
    rig.add("decode", mixed=True)
    (_, first), (_, second) = (rig.turn(rig.prompt()) for _ in range(2))
    rig.push_off_devices()
    assert rig.turn(first)[0] == 384
    rig.cluster.replace_scheduler()
    rig.cluster.wait_ready()
    assert rig.turn(second)[0] == 384


@pytest.mark.slow
def test_a_prefix_in_any_tier_serves_only_its_cache_group_and_its_weights(rig):
    old_prefill, _ = rig.add("prefill", "decode")
    _, second = rig.turn(rig.prompt(), tenant="ann")
    assert rig.turn(second, tenant="eve")[0] == 0  # it is on both devices
    rig.push_off_devices()
    assert rig.turn(second, tenant="mallory")[0] == 0
    assert rig.turn(second, tenant="bob")[0] == 384  # from the decode worker's host

    old_prefill.kill()
    rig.add("prefill", "decode", toy_weights="new")
    assert rig.turn(second, "new", tenant="bob")[0] == 0


@pytest.mark.slow
def test_a_source_that_is_killed_during_a_pull_costs_only_time(rig):
    _, source = rig.add("prefill", "decode")
    _, second = rig.turn(rig.prompt())
    rig.add("decode")
    source.freeze()
    stream = rig.send(second)
    wait_until(lambda: any(r.state != "queued" for r in rig.cluster.requests().values()))
    source.kill()
    assert rig.check(second, stream)[0] == 320  # the first prompt, which it had computed itself


@pytest.mark.slow
def test_agents_that_outgrow_every_tier_get_right_answers_and_leak_no_host_memory(rig):
    rig.add("prefill", "decode", "decode", host_cache_gib=gib(30), host_swap_gib=gib(30))
    prompts, cached = [rig.prompt(200) for _ in range(8)], 0
    for _ in range(3):
        streams = [rig.send(prompt, priority=index % 3) for index, prompt in enumerate(prompts)]
        hits, prompts = zip(*map(rig.check, prompts, streams), strict=True)
        cached += sum(hits)
    assert cached > 8 * 200

    def on_hosts():
        return {worker.name: worker.host_cached_blocks for worker in rig.cluster.state().workers}

    believed = on_hosts()
    rig.cluster.replace_scheduler()  # which learns from each Hello what is really there
    rig.cluster.wait_ready()
    assert on_hosts() == believed and all(believed.values())
