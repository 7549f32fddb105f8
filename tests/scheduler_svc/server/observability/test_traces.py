"""What a real collector receives."""

import asyncio
import json

import pytest

from tests.support.collector import Collector
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.server_rig import ask, serving, until

PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture
def collector(monkeypatch):
    with Collector() as collector:
        for name, value in collector.env.items():
            monkeypatch.setenv(name, value)
        yield collector


async def trace_of(collector, answer):
    trace = await asyncio.to_thread(collector.wait_for, answer.ended.trace_id)
    trace.assert_tiled()
    return trace


def reasons(trace):
    return [s.attributes["baton.wait.reason"] for s in trace.children if s.name == "baton.queue"]


async def test_a_request_has_one_trace_whose_phases_tile_its_time(collector):
    async with serving(lending=False) as rig:
        many = rig.many()
        handle = await many.open(ask("secret", max_tokens=5, priority=3, request_id="r", seed=7))
        prefill = await rig.worker("p", "prefill")
        await rig.worker("d", "decode")
        trace = await trace_of(collector, await many.result(handle))
    assert trace.steps == [
        ("baton.queue", None),
        ("baton.prefill", "p"),
        ("baton.queue", "p"),
        ("baton.transfer", "d"),
        ("baton.decode", "d"),
    ]
    assert "worker" in trace.children[0].attributes["baton.wait.reason"]
    root = trace.root
    assert (root.name, root.error, root.parent_id) == ("baton.request", None, "")
    assert root.resource["service.name"] == "baton-scheduler"
    expected = {
        "rpc.method": "GenerateMany",
        "rpc.system": "grpc",
        "rpc.system.name": "grpc",
        "rpc.service": "baton.v1.SchedulerService",
        "rpc.status_code": "OK",
        "rpc.grpc.status_code": 0,
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "echo",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.seed": 7,
        "gen_ai.response.id": "r",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": 6,
        "gen_ai.usage.output_tokens": 5,
        "baton.priority": 3,
    }
    assert {name: root.attributes[name] for name in expected} == expected
    assert prefill.places[0].traceparent == f"00-{root.trace_id}-{root.span_id}-01"
    assert "secre" not in repr(trace)


@pytest.mark.parametrize("mode", ["pause", "swap", "recompute"])
async def test_a_preemption_names_its_winner_and_the_two_traces_link_to_each_other(collector, mode):
    async with serving(preemption_mode=mode) as rig:
        worker = await rig.worker(max_sequences=1, host_blocks=99, steps=2)
        many = rig.many()
        victim = await many.open(ask("ab", max_tokens=6, priority=10, request_id="v"), tokens=2)
        winner = await many.open(ask("cd", max_tokens=2, request_id="urgent"))
        await rig.reach("urgent", "prefilling")
        worker.allow()
        lost = await trace_of(collector, await many.result(victim))
        won = await trace_of(collector, await many.result(winner))
    again = ["baton.prefill"] * (mode == "recompute")
    before = ["baton.queue", "baton.prefill", "baton.decode"]
    assert [name for name, _ in lost.steps] == [*before, "baton.preemption", *again, "baton.decode"]
    assert (many.answers[victim].text, many.answers[victim].ended.usage.preemptions) == (
        "ababab",
        1,
    )
    span = lost.only("baton.preemption")
    assert span.attributes["baton.preemption.mode"] == mode
    assert span.attributes["baton.preemption.winner.id"] == "urgent"
    assert span.attributes["baton.preemption.predicted_ms.pause"] == 0
    assert span.attributes["baton.preemption.predicted_ms.recompute"] > 0
    assert span.attributes["baton.preemption.cost_ms"] > 0
    parts = lost.below(span)
    parts.assert_tiled()
    assert parts.names[0] == "baton.yield" and "baton.queue" in parts.names
    assert (parts.names[-1] == "baton.restore") == (mode == "swap")
    assert [link[:2] for link in span.links] == [(won.root.trace_id, won.root.span_id)]
    assert [link[:2] for link in won.root.links] == [(lost.root.trace_id, lost.root.span_id)]
    done = {"pause": "paused", "swap": "swapped out", "recompute": "dropped"}[mode]
    assert f"w had no free sequence slot; {done} v (priority 10)" in reasons(won)


async def test_a_request_that_grows_into_anothers_room_is_linked_with_it_too(collector):
    async with serving(reserve_clip_tokens=0, grant_tokens=4) as rig:
        worker = await rig.worker(kv_blocks=5, steps=0)
        many = rig.many()
        handles = [await many.open(ask(text, max_tokens=60)) for text in (b"first", b"last")]
        worker.allow()
        won, lost = [await trace_of(collector, await many.result(each)) for each in handles]
    preemption = next(span for span in lost.children if span.name == "baton.preemption")
    assert preemption.attributes["baton.preemption.for_growth"]
    assert preemption.links[0][:2] == (won.root.trace_id, won.root.span_id)
    assert won.only("baton.decode").links[0][:2] == (lost.root.trace_id, lost.root.span_id)


async def test_each_wait_is_a_span_that_says_behind_whom_or_short_of_what(collector):
    async with serving() as rig:
        worker = await rig.worker(kv_blocks=8, steps=1)
        many = rig.many()
        await many.open(ask(b"a" * 90, max_tokens=3), tokens=1)
        await many.open(ask(b"b" * 90, max_tokens=3, request_id="ahead"))
        last = await many.open(ask(b"c" * 90, max_tokens=3))
        worker.allow()
        trace = await trace_of(collector, await many.result(last))
    behind, short = (span.attributes for span in trace.children[:2])
    assert (behind["baton.wait.cause"], behind["baton.wait.behind.id"]) == ("behind", "ahead")
    assert (short["baton.wait.cause"], short["baton.wait.short_blocks"]) == ("kv", 4)
    assert short["baton.wait.reason"] == "w was short by 4 blocks"


async def test_every_bad_end_has_a_complete_trace_with_its_status(collector, caplog):
    async with serving() as rig:
        worker = await rig.worker(max_sequences=1, steps=1)
        many = rig.many()
        failed = await many.open(ask("a", request_id="first"), tokens=1)
        cancelled = await many.open(ask("a"))
        await many.send(cancels=[cancelled])
        answers = [
            await many.run(ask("a", top_p=7, request_id="bad\nid")),
            await many.run(ask(messages=[{"role": "oracle", "content": "secret"}])),
            await many.run(ask(b"a", max_tokens=2**30)),
            await many.run(ask("a", model="typo")),
            await many.result(cancelled),
            await many.run(ask(b"a"), timeout_ms=50),
        ]
        update = {"attempt": worker.places[0].attempt, "kind": "UPDATE_KIND_FAILED"}
        worker.send(report={"updates": [update]})
        answers.append(await many.result(failed))
        traces = [await trace_of(collector, answer) for answer in answers]
    assert [trace.root.attributes["error.type"] for trace in traces] == [
        *["INVALID_ARGUMENT"] * 3,
        *["NOT_FOUND", "CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL"],
    ]
    assert all(trace.root.error for trace in traces)
    assert reasons(traces[5])[-1].endswith("sequence slot")
    assert traces[6].names[-1] == "baton.decode"
    assert "secret" in answers[1].ended.message
    assert "secret" not in repr(traces) + caplog.text


@pytest.mark.parametrize(("timeout_s", "status"), [(None, "CANCELLED"), (0.5, "DEADLINE_EXCEEDED")])
async def test_the_end_of_a_call_is_traced_as_what_it_was(collector, timeout_s, status):
    async with serving() as rig:
        await rig.models()
        call = rig.stub.Generate(ask("a"), timeout=timeout_s)
        first = await call.read()
        if timeout_s is None:
            call.cancel()
        trace = await asyncio.to_thread(collector.wait_for, first.trace_id)
    assert trace.root.attributes["error.type"] == status


async def test_a_callers_trace_is_continued_and_a_start_overrides_its_calls(collector):
    other = "00-" + "1" * 32 + "-" + "2" * 16
    async with serving() as rig:
        worker = await rig.worker()
        many = rig.many(metadata=(("traceparent", PARENT), ("tracestate", "vendor=1")))
        unsampled = await many.run(ask("a", max_tokens=1), traceparent=other + "-00")
        garbled = await many.run(ask("a", max_tokens=1), traceparent="nonsense")
        root = (await trace_of(collector, await many.run(ask("a", max_tokens=1)))).root
        assert (await trace_of(collector, garbled)).root.parent_id == ""
    assert f"00-{root.trace_id}-{root.parent_id}-01" == PARENT
    assert root.trace_state == "vendor=1"
    assert unsampled.ended.trace_id == "1" * 32 not in collector.spans
    assert worker.places[0].traceparent.split("-")[1::2] == ["1" * 32, "00"]


async def test_an_engines_own_request_is_traced_and_says_if_orders_were_only_observed(collector):
    greeting = hello("vllm")
    greeting.abilities.CopyFrom(type(greeting.abilities)(self_paced=True))
    own = {"handle": 1, "request_id": "own", "prompt_tokens": 8, "age_ms": 250, "observed": True}
    async with serving() as rig:
        engine = rig.attach(greeting)
        await until(lambda: engine.welcome)
        engine.send(report={"own": {"announced": [own | {"traceparent": PARENT}]}})
        await rig.reach("own", "prefilling")
        end = {"handle": 1, "kind": "OWN_EVENT_KIND_FINISHED"}
        engine.send(report={"own": {"handles": [1], "output_tokens": [3], "events": [end]}})
        trace = await asyncio.to_thread(collector.wait_for, PARENT.split("-")[1])
    trace.assert_tiled()
    assert reasons(trace)[0] == "its engine had not yet told Baton of it"
    assert all(span.attributes["baton.observed"] for span in trace.spans)
    root = trace.root.attributes
    assert (root["rpc.method"], root["gen_ai.usage.output_tokens"]) == ("Attach", 3)
    assert root["baton.ttft_ms"] >= 250 and "gen_ai.request.seed" not in root


async def test_requests_finish_while_the_collector_hangs(collector):
    collector.answering.clear()
    async with serving() as rig:
        await rig.worker()
        many = rig.many()
        answers = [await many.run(ask("a", max_tokens=2)) for _ in range(20)]
        assert not collector.spans
        collector.answering.set()
    assert set(collector.spans) == {answer.ended.trace_id for answer in answers}


async def test_recorded_traffic_keeps_lengths_and_shared_prefixes_and_no_text(tmp_path):
    path, shared = tmp_path / "traffic.jsonl", "s" * 1024
    for _ in range(2):
        async with serving(record_trace=str(path)) as rig:
            await rig.worker()
            many = rig.many()
            await many.run(
                ask(shared + "one", max_tokens=2, priority=4, tenant="t", ttft_slo_ms=50)
            )
            await many.run(ask(shared + "two", stop=["sss"]))
            await many.run(ask("refused", top_k=-1))
    first, second, after_restart, _ = map(json.loads, path.read_text().splitlines())
    one, two = first.pop("hash_ids"), second.pop("hash_ids")
    assert 0 <= first.pop("timestamp") < second.pop("timestamp")
    assert second == {"input_length": 1027, "output_length": 3}
    asked = {"max_tokens": 2, "priority": 4, "tenant": "t", "ttft_slo_ms": 50}
    assert first == {"input_length": 1027, "output_length": 2, **asked}
    assert (one[:2], len({*one, *two})) == (two[:2], 4)
    assert not set(one) & set(after_restart["hash_ids"])
