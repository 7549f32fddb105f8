"""Answers with tools and grammars are preempted and resumed exactly, on Baton's own workers."""

import pytest

from tests.support.cluster import Cluster
from tests.support.tool_caller import script
from tests.support.tool_caller.interruptions import (
    CALLS,
    JSON_VALUE,
    STRICT_CALLS,
    checkpoint,
    interrupt,
    kill,
    preempt,
    through_client,
    through_gateway,
)

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("tool_preemption")]

MODEL, SLOTS = "tool-caller", 2
FEW_STEPS = 10


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One worker, which prefills too. It has no host memory, so a victim is computed again."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add(
            "decode",
            model=checkpoint(),
            served_model_name=MODEL,
            max_sequences=SLOTS,
            kv_tokens=4096,
            host_swap_gib=0,
            report_interval_ms=0,
        )
        cluster.add_gateway()
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def worker(cluster):
    return cluster.workers["decode-0"]


@pytest.fixture
def ways(cluster):
    return [through_gateway(cluster.gateways[0].url, MODEL), through_client(cluster.client)]


@pytest.mark.parametrize("way", [0, 1], ids=["gateway", "client"])
@pytest.mark.parametrize("task", [CALLS, STRICT_CALLS, JSON_VALUE], ids=["call", "strict", "json"])
def test_an_urgent_request_cuts_into_an_answer_which_goes_on_unchanged(
    cluster, worker, ways, way, task
):
    ask = ways[way]
    cut = interrupt(cluster, worker, ask, task, SLOTS, preempt(cluster, worker, ask))
    print(cut)
    assert cut.steps_waited <= FEW_STEPS


@pytest.mark.parametrize("task", [CALLS, JSON_VALUE], ids=["call", "json"])
@pytest.mark.parametrize("part", ["worker", "scheduler"])
def test_answers_go_on_unchanged_when_a_part_is_killed(cluster, worker, ways, part, task):
    def ask(task, city):
        """One answer goes through the gateway, and the other through the client."""
        return ways[script.CITIES.index(city)](task, city)

    interrupt(
        cluster, worker, ask, task, SLOTS, kill(worker if part == "worker" else cluster.scheduler)
    )
