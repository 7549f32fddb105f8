"""The OTEL_* variables do what they say."""

import random
import time

import pytest

from baton.telemetry.tracing import Span, Tracing
from tests.support.collector import Collector


def tracing_with(monkeypatch, env, **more):
    for name, value in (env | more).items():
        monkeypatch.setenv(name, value)
    return Tracing("test")


def export_one(tracing):
    ids, now_s = tracing.begin("root"), time.monotonic()
    spans = [
        Span("root", ids, now_s - 2, now_s, {}),
        Span("child", ids.child(), now_s - 2, now_s, {}),
    ]
    tracing.export(lambda: spans)
    return ids.trace_hex


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_spans_arrive_over_either_protocol_with_wall_times(monkeypatch, protocol):
    with Collector(protocol) as collector:
        tracing = tracing_with(monkeypatch, collector.env, OTEL_SERVICE_NAME="renamed")
        before_ns = time.time_ns()
        trace = collector.wait_for(export_one(tracing))
        tracing.close(5)
    assert (trace.names, trace.root.resource["service.name"]) == (["child"], "renamed")
    assert trace.root.end_ns - trace.root.start_ns == pytest.approx(2e9)
    assert trace.root.start_ns < before_ns + 60e9 and before_ns - 1e9 < trace.root.end_ns


@pytest.mark.parametrize(
    "env",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "None"},
        {"OTEL_TRACES_EXPORTER": "console"},
        {"OTEL_TRACES_SAMPLER": "always_off"},
    ],
)
def test_with_tracing_off_a_request_still_has_a_trace_id(monkeypatch, env):
    with Collector() as collector:
        tracing = tracing_with(monkeypatch, collector.env, **env)
        ids = tracing.begin("root")
        tracing.close(5)
    assert (ids.sampled, ids.trace_id > 0) == (False, True)


def test_ids_differ_even_if_an_engine_seeds_the_random_module():
    tracing, state = Tracing("test"), random.getstate()
    first = tracing.begin("root")
    random.setstate(state)
    assert tracing.begin("root").span_id != first.span_id


def test_a_ratio_samples_by_trace_id(monkeypatch):
    sampler = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"}
    with Collector() as collector:
        tracing = tracing_with(monkeypatch, collector.env, **sampler)
        low, high = (tracing.begin("root", f"00-{digit * 32}-{'1' * 16}-01") for digit in "1e")
        tracing.close(5)
    assert (low.sampled, high.sampled) == (True, False)


def test_a_stuck_collector_costs_whole_traces_and_cannot_block_a_stop(monkeypatch, caplog):
    with Collector() as collector:
        collector.answering.clear()
        tracing = tracing_with(monkeypatch, collector.env, OTEL_BSP_MAX_QUEUE_SIZE="3")
        trace_ids = [export_one(tracing)]
        assert collector.called.wait(30)
        trace_ids += [export_one(tracing) for _ in range(10)]
        tracing.close(0.01)
        collector.answering.set()
        collector.wait_for(trace_ids[-1])
    kept = [trace_ids[0], *trace_ids[-3:]]
    assert {name: len(spans) for name, spans in collector.spans.items()} == dict.fromkeys(kept, 2)
    assert "did not take the last traces" in caplog.text and len(caplog.messages) <= 3


@pytest.mark.parametrize("name", ["OTEL_BSP_MAX_QUEUE_SIZE", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"])
def test_a_number_that_cannot_be_used_is_named_and_its_default_holds(monkeypatch, caplog, name):
    with Collector() as collector:
        tracing = tracing_with(monkeypatch, collector.env, **{name: "0"})
        collector.wait_for(export_one(tracing))
        tracing.close(5)
    assert name in caplog.text


def test_values_keep_their_types_and_none_is_too_odd_to_send(monkeypatch):
    values = {"a": True, "b": 1, "c": 1.5, "d": ["x"], "e": 2**64 - 1, "f": "é\ud800"}
    with Collector() as collector:
        tracing = tracing_with(monkeypatch, collector.env)
        ids = tracing.begin("root")
        tracing.export(lambda: [Span("root", ids, 0, 1, values, error="\ud800")])
        root = collector.wait_for(ids.trace_hex).root
        tracing.close(5)
    assert repr(root.attributes) == repr(values | {"e": str(2**64 - 1), "f": "é?"})
    assert root.error == "?"
