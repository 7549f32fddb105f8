"""The cache of segments is bounded, and keeps tenants apart."""

from baton.text.cache import IDLE_S, SegmentCache


def misses(cache, tenant, texts, tokenizer="one"):
    made = []

    def make(text):
        made.append(text)
        return text.encode()

    found = cache.of(tenant).get_or_make([(tokenizer, text) for text in texts], make)
    assert found == [text.encode() for text in texts]
    return made


def test_a_segment_is_found_only_by_its_tenant_and_for_its_tokenizer():
    cache = SegmentCache()
    assert misses(cache, "acme", ["a", "b"]) == ["a", "b"]
    assert misses(cache, "acme", ["b", "c", "a"]) == ["c"]
    assert misses(cache, "globex", ["a"]) == misses(cache, "acme", ["a"], "other") == ["a"]


def test_a_flood_evicts_its_own_stalest_segments_and_nobody_elses():
    cache = SegmentCache(capacity_bytes=20_000)
    misses(cache, "acme", ["mine"])
    for number in range(200):
        misses(cache, "flood", ["system prompt", f"text {number}"])
        assert cache.size_bytes <= 20_000
    assert misses(cache, "acme", ["mine"]) == []
    assert misses(cache, "flood", ["system prompt", "text 199", "text 0"]) == ["text 0"]


def test_many_tenants_or_one_huge_segment_do_not_pass_the_bound():
    cache = SegmentCache(capacity_bytes=20_000)
    for number in range(200):
        misses(cache, f"tenant {number}", ["a", "x" * 30_000])
        assert cache.size_bytes <= 20_000


def test_an_idle_tenant_is_forgotten():
    now_s = [0.0]
    cache = SegmentCache(clock=lambda: now_s[0])
    misses(cache, "idle", ["a"])
    for _ in range(2):
        misses(cache, "busy", ["a"])
        now_s[0] += 0.6 * IDLE_S
    assert (misses(cache, "busy", ["a"]), misses(cache, "idle", ["a"])) == ([], ["a"])
