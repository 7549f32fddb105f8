"""A preempted request, as an operator would find it in a real Jaeger."""

import json

import psutil
import pytest

from tests.support.cluster import HOST, wait_until
from tests.support.contest import SERVICES, contest
from tests.support.jaeger import jaeger

pytestmark = pytest.mark.integration


def linked(trace, name):
    (span,) = (span for span in trace["spans"] if span["operationName"] == name)
    (link,) = (each for each in span["references"] if each["refType"] == "FOLLOWS_FROM")
    return link["traceID"], {tag["key"]: tag["value"] for tag in span["tags"]}


def test_a_search_for_swaps_finds_the_victim_whose_link_leads_to_the_winner_and_back(tmp_path):
    def whole(traces):
        services = [{each["serviceName"] for each in t["processes"].values()} for t in traces]
        return services == [SERVICES] and traces[0]

    with jaeger(tmp_path) as server, contest(tmp_path, server.env) as rig:
        assert {each.laddr.ip for each in psutil.Process(server.pid).net_connections()} == {HOST}
        victim, winner = rig.preempt()
        search = {
            "service": "baton-scheduler",
            "tags": json.dumps({"baton.preemption.mode": "swap"}),
        }
        lost = wait_until(lambda: whole(server.api("traces", **search)), "the victim's trace")
        won_id, tags = linked(lost, "baton.preemption")
        won = wait_until(lambda: whole(server.api(f"traces/{won_id}")), "the winner's trace")

    assert (lost["traceID"].zfill(32), won_id.zfill(32)) == (victim.trace, winner.trace)
    assert tags["baton.preemption.winner.id"] == winner.request
    assert tags["baton.preemption.cost_ms"] > 0 < tags["baton.preemption.predicted_ms.recompute"]
    assert linked(won, "baton.request")[0] == lost["traceID"]


def test_a_search_for_a_session_finds_its_turns_and_where_their_prompts_came_from(tmp_path):
    def turns(tag, value):
        search = {"service": "baton-scheduler", "tags": json.dumps({tag: value})}
        spans = [span for trace in server.api("traces", **search) for span in trace["spans"]]
        roots = [span for span in spans if span["operationName"] == "baton.request"]
        tags = [{tag["key"]: tag["value"] for tag in root["tags"]} for root in roots]
        return len(tags) > 1 and {each["gen_ai.response.id"]: each for each in tags}

    with jaeger(tmp_path) as server, contest(tmp_path, server.env) as rig:
        rig.complete("c" * 300, 2, session_id="another")
        named = [rig.complete("a" * n, 2, session_id="run-7").request for n in (300, 400)]
        unnamed = [rig.complete("b" * n, 2).request for n in (300, 400)]
        by_id = wait_until(lambda: turns("gen_ai.conversation.id", "run-7"), "its turns")
        by_prefix = wait_until(lambda: turns("session.id", unnamed[0]), "its turns")

    assert (by_id.keys(), by_prefix.keys()) == (set(named), set(unnamed))
    first, second = map(by_id.get, named)
    assert first["baton.cache.miss"] == "first_turn" and "baton.cache.miss" not in second
    assert second["baton.cache.device_tokens"] == second["baton.cached_tokens"] == 288
