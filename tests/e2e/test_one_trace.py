"""One request, followed through the gateway, the scheduler and both workers."""

import json

from tests.support.cluster import wait_until
from tests.support.collector import Collector
from tests.support.commands import baton
from tests.support.contest import SERVICES, contest


def whole_trace(collector, trace_id):
    def complete():
        names = [(span.service, span.name) for span in collector.spans.get(trace_id, ())]
        ends = [("baton-prefill", "worker.attempt"), ("baton-decode", "worker.attempt")]
        return {service for service, _ in names} == SERVICES and set(ends) <= set(names)

    collector.wait_until(complete)
    return collector.wait_for(trace_id)


def share(spans, whole):
    return sum(span.end_ns - span.start_ns for span in spans) / (whole.end_ns - whole.start_ns)


def test_a_preempted_request_has_one_trace_that_accounts_for_its_time(tmp_path):
    with (
        Collector() as collector,
        contest(tmp_path, collector.env, log_format="json", log_level="debug") as rig,
    ):
        victim, winner = rig.preempt()
        trace, won = (whole_trace(collector, ids.trace) for ids in (victim, winner))
        address = rig.cluster.address
        (story,) = baton("explain", victim.request, "--json", "--scheduler", address).json()[
            "stories"
        ]
        log = wait_until(lambda: victim.trace in (text := rig.cluster.scheduler.log()) and text)

    assert trace.root.service == "baton-gateway"
    request = trace.below(trace.only("baton.request"))
    assert len(trace.spans) == len({span.span_id for span in trace.spans}) < 30
    by_workers = [span for span in request.children if span.service != "baton-scheduler"]
    request.children = [span for span in request.children if span not in by_workers]

    request.assert_tiled()
    assert share(request.children, trace.root) >= 0.95
    preemption = request.below(request.only("baton.preemption"))
    preemption.assert_tiled()
    waits = [span for span in trace.spans if span.name == "baton.queue"]
    assert all(span.attributes["baton.wait.reason"] for span in waits)
    assert preemption.root.links[0][:2] == (winner.trace, won.only("baton.request").span_id)
    assert won.only("baton.request").links[0][:2] == (victim.trace, request.root.span_id)

    assert [(s.service, s.name) for s in by_workers if s.name != "worker.attempt"] == [
        *[("baton-prefill", "worker.chunk")] * 3,
        ("baton-decode", "worker.pull"),
        ("baton-decode", "worker.decode"),
        ("baton-decode", "worker.swap_out"),
        ("baton-decode", "worker.swap_in"),
        ("baton-decode", "worker.decode"),
    ]
    assert sum(s.attributes["baton.tokens"] for s in by_workers if s.name == "worker.decode") == 119

    told = [line["span"] for line in story["lines"] if not line["text"].startswith("meanwhile")]
    assert told == [*request.names, "baton.request"]
    lines = [json.loads(line) for line in log.splitlines() if victim.trace in line]
    assert [(line["request_id"], line["status"]) for line in lines] == [(victim.request, "length")]
