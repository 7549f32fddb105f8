"""The spans of toy workers, for one request that is chunked, handed off, swapped and paused."""

import itertools

import pytest

from baton.v1 import worker_pb2 as pb
from tests.support.collector import Collector
from tests.support.fakes.worker_script import ScriptedScheduler, batch, grant, place, pull, whole
from tests.support.rigs.server_rig import until

PROMPT = list(range(50))
TRACE_ID, PARENT_ID = f"{7:032x}", f"{9:016x}"
SAMPLED, UNSAMPLED = (f"00-{TRACE_ID}-{PARENT_ID}-{flags}" for flags in ("01", "00"))


@pytest.fixture
def collector(monkeypatch):
    with Collector() as listening:
        for name, value in listening.env.items():
            monkeypatch.setenv(name, value)
        yield listening


async def test_each_chunk_copy_and_run_of_decoding_is_one_span(collector):
    async with ScriptedScheduler() as scheduler:
        source, worker = await scheduler.toy("source"), await scheduler.toy("destination")
        source.order(place(1, PROMPT, traceparent=SAMPLED), batch((1, 0, 20)), batch((1, 20, 50)))
        await source.until(lambda: source.tokens[1])
        worker.order(*whole(3, [1]), *whole(4, [1], traceparent=UNSAMPLED))
        worker.order(place(2, PROMPT, 21, answer=source.tokens[1], traceparent=SAMPLED))
        worker.order(pull(2, source.hello.kv_address, 1, 50))
        for tokens in range(1, 6):  # waits for grants do not break a run
            worker.order(grant(2, 50 + tokens))
            await worker.until(lambda tokens=tokens: len(worker.tokens[2]) == tokens)
        source.order(pb.Order(release=1))
        worker.order(pb.Order(swap_out=2), pb.Order(swap_in=2), grant(2))
        await until(lambda: len(collector.spans[TRACE_ID]) >= 9)

    spans = sorted(collector.spans[TRACE_ID], key=lambda span: span.end_ns)
    assert (list(collector.spans), {span.parent_id for span in spans}) == ([TRACE_ID], {PARENT_ID})
    assert len({span.span_id for span in spans}) == 9
    parts = [span for span in spans if span.name != "worker.attempt"]
    assert [
        (s.attributes["baton.worker"], s.name, s.attributes["baton.tokens"]) for s in parts
    ] == [
        ("source", "worker.chunk", 20),
        ("source", "worker.chunk", 30),
        ("destination", "worker.pull", 50),
        ("destination", "worker.decode", 5),
        ("destination", "worker.swap_out", 55),
        ("destination", "worker.swap_in", 7),
        ("destination", "worker.decode", 15),
    ]
    assert all(a.start_ns < b.start_ns for a, b in itertools.pairwise(parts))
    outcomes = {s.attributes["baton.outcome"] for s in spans if s not in parts}
    assert outcomes == {"released", "finished"}
