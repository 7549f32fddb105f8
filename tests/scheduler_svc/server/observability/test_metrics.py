"""What /metrics and an OTLP collector get."""

import asyncio
import re
import time
from pathlib import Path

import aiohttp
import pytest

from scheduler_svc.core.settings import Targets, TenantSettings
from scheduler_svc.server.observability import limits
from scheduler_svc.server.observability.metrics import catalog, queue_stats
from scheduler_svc.server.observability.metrics.counters import Counters
from scheduler_svc.server.settings import ApiKey, ModelEntry
from tests.support.collector import Collector
from tests.support.observability import scrape
from tests.support.rigs.server_rig import ask, serving, until


async def scraped(rig, condition):
    async def look():
        now = await scrape(rig)
        return now if condition(now) else await asyncio.sleep(0.05)

    return await until(look)


async def test_the_metrics_count_what_happened():
    targets = {0: Targets(ttft_slo_ms=600_000, tpot_slo_ms=1e-6)}
    async with serving(preemption_mode="recompute", priorities=targets, lending=False) as rig:
        await rig.worker("p", "prefill")
        decode = await rig.worker("d", "decode", max_sequences=1, steps=1)
        many = rig.many()
        victim = await many.open(ask("abcd", max_tokens=6, priority=10, tenant="t"), tokens=2)
        late = await many.open(ask("ab", max_tokens=2, priority=10, tenant="t"))
        during = await scraped(rig, lambda now: now.sum("baton_waiting_requests", tenant="t"))
        await many.run(ask("xyz", top_p=7))
        winner = await many.open(ask("xyz", max_tokens=2))
        await rig.state(lambda model: model.preemptions)
        decode.allow()
        await asyncio.gather(*map(many.result, (victim, late, winner)))
        await rig.idle()
        after = await scraped(rig, lambda now: not now.sum("baton_running_requests"))

    assert during.sum("baton_running_requests", model="echo", priority="10", tenant="t") == 1
    assert during.sum("baton_queue_age_seconds", tenant="t") > 0
    assert during.sum("baton_sequences", worker="d") == during.sum("baton_ready") == 1
    assert during.sum("baton_kv_used_tokens", worker="d") == 16
    assert during.sum("baton_workers", role="decode", health="healthy") == 1
    assert after.sum("baton_waiting_requests") == after.sum("baton_queue_age_seconds") == 0
    assert after.sum("baton_requests_total", status="ok") == 3
    assert after.sum("baton_requests_total", status="invalid_argument", model="other") == 1
    assert after.sum("baton_ttft_seconds_count") == after.sum("baton_tpot_seconds_count") == 3
    assert after.sum("baton_targets_total") == 2
    assert after.sum("baton_targets_total", latency="ttft", result="met") == 1
    assert after.sum("baton_targets_total", latency="tpot", result="missed") == 1
    assert after.sum("baton_prompt_tokens_total") == 9
    assert after.sum("baton_output_tokens_total") == after.sum("baton_answer_tokens_total") == 10
    assert after.sum("baton_preemptions_total", mode="recompute", priority="10") >= 1
    assert after.sum("baton_wasted_tokens_total") >= 6
    assert after.sum("baton_prefilled_tokens_total") > 9
    assert after.sum("baton_transfer_seconds_count", kind="pull") >= 3


async def test_a_request_that_never_got_a_token_misses_its_target():
    async with serving() as rig:
        await rig.worker(steps=0)
        await rig.many().run(ask(b"a", ttft_slo_ms=1), timeout_ms=20)
        assert (await scrape(rig)).sum("baton_targets_total", latency="ttft", result="missed") == 1


async def test_a_refusal_for_a_rate_limit_is_not_counted_as_a_full_queue():
    async with serving(tenants={"t": TenantSettings(requests_per_minute=1)}) as rig:
        await rig.worker()
        for batch_id in ("", "", "", "b"):
            await rig.many().run(
                ask(b"a", model="echo", tenant="t", max_tokens=1, batch_id=batch_id)
            )
        now = await scrape(rig)
    counts = now.of("baton_requests_total", model="echo", tenant="t")
    counts = {each.labels["status"]: each.value for each in counts if each.value}
    assert counts == {"ok": 1, "rate_limited": 2, "deferred": 1}


async def test_every_series_that_a_rate_needs_is_there_at_zero_before_any_request():
    async with serving(models={"m": ModelEntry()}, priorities={5: Targets()}) as rig:
        first = await scrape(rig)
    for metric in catalog.ALL:
        if metric.kind is not catalog.Kind.GAUGE and metric.labels:
            assert first.sum(metric.name + "_count" * bool(metric.bounds), model="m") == 0
    assert first.values("baton_ttft_seconds_count", "priority") == {"0", "5"}
    assert first.sum("baton_workers_wanted", model="m", role="decode") == 1


async def test_a_backlog_raises_the_workers_wanted_and_a_blocked_loop_shows_as_lag(monkeypatch):
    monkeypatch.setattr(queue_stats, "_SLICE", 7)
    async with serving() as rig:
        await rig.worker("d", "decode", max_sequences=1, steps=0)
        await rig.many().start(*[ask(b"a")] * 200)
        time.sleep(0.3)  # noqa: ASYNC251
        await scraped(rig, lambda now: now.sum("baton_workers_wanted", role="decode") > 1)
        now = await scraped(rig, lambda now: now.sum("baton_waiting_requests") == 199)
    assert now.sum("baton_running_requests") == 1
    assert now.sum("baton_loop_lag_seconds_sum") >= 0.19


async def test_labels_are_bounded_and_lose_no_count(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_LABELS", 4)
    monkeypatch.setattr(limits, "MAX_PRIORITY_LABELS", 2)
    monkeypatch.setattr(limits, "MAX_WORKER_LABELS", 1)
    odd = 'a"b\\{c}'
    async with serving(tenants={"listed": TenantSettings()}) as rig:
        await asyncio.gather(rig.worker("w1"), rig.worker("w2"))
        many = rig.many()
        await many.run(ask("a", top_p=7, tenant="refused", priority=99))
        for priority, tenant in enumerate([odd, "b", "c", "d", "listed"]):
            await many.run(ask(b"a", max_tokens=1, tenant=tenant, priority=priority))
        now = await scrape(rig)
    assert now.values("baton_requests_total", "tenant") == {"", "listed", odd, "b", "other"}
    assert now.values("baton_requests_total", "priority") == {"0", "1", "other"}
    assert now.sum("baton_requests_total") == 6
    assert now.sum("baton_sequence_slots", worker="other") == 256


def test_combinations_and_models_are_bounded_and_a_forgotten_model_frees_its_label(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODEL_LABELS", 1)
    monkeypatch.setattr(limits, "MAX_LABEL_SETS", 2)
    counters = Counters()
    label_sets = [counters.label_set(model, 0, tenant) for model, tenant in ("aa", "ba", "ab")]
    assert label_sets == [("a", "0", "a"), ("other", "0", "a"), ("a", "other", "other")]
    counters.keep_models({"b"})
    assert counters.label_set("b", 0, "a") == ("b", "0", "a")
    assert set(counters.read()[catalog.OUTPUT_TOKENS]) == {("b",), ("other",)}


async def test_with_keys_only_an_operator_sees_the_tenants():
    keys = {"worker_key": "w" * 32, "operator_key": "o" * 32}
    async with serving(api_keys=(ApiKey(key="t" * 32, tenant="acme"),), **keys) as rig:
        many = rig.many(metadata=(("authorization", "Bearer " + "t" * 32),))
        await many.run(ask(b"a"), timeout_ms=1)
        anyone, operator = await scrape(rig), await scrape(rig, "o" * 32)
        for key, status in (("t" * 32, 403), ("wrong", 401)):
            with pytest.raises(aiohttp.ClientResponseError) as refused:
                await scrape(rig, key)
            assert refused.value.status == status
    assert "acme" not in anyone.text
    assert anyone.sum("baton_requests_total") == 1
    assert operator.sum("baton_requests_total", tenant="acme") == 1


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_a_collector_gets_the_same_metrics(monkeypatch, protocol):
    with Collector(protocol) as collector:
        for name, value in (collector.env | {"OTEL_METRIC_EXPORT_INTERVAL": "50"}).items():
            monkeypatch.setenv(name, value)
        async with serving() as rig:
            await rig.worker()
            await rig.many().run(ask("abc", max_tokens=2))
            now = await scrape(rig)

            def answered():
                tokens = collector.metrics.get("baton_answer_tokens")
                return tokens and tokens.sum.data_points[0].as_double == 2

            await asyncio.to_thread(collector.wait_until, answered)
    assert set(collector.metrics) == {m.name.removesuffix("_total") for m in catalog.ALL}
    (ttft,) = collector.metrics["baton_ttft_seconds"].histogram.data_points
    assert (ttft.count, ttft.sum) == (1, now.sum("baton_ttft_seconds_sum"))
    assert len(ttft.bucket_counts) == len(ttft.explicit_bounds) + 1
    assert [pair.value.string_value for pair in ttft.attributes] == ["echo", "0"]


def test_the_docs_list_every_metric():
    page = (Path(__file__).parents[4] / "docs/operating.md").read_text()
    assert {metric.name for metric in catalog.ALL} <= set(re.findall(r"`(\w+)`", page))
