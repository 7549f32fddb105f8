"""Agents' requests on a real llama-server, with the tiny checkpoint that calls tools."""

import os
import subprocess
import sys

import pytest

from tests.support.cluster import Cluster
from tests.support.llama_server import ROOT, TOOLS, LlamaServer
from tests.support.tool_caller import script
from tests.support.tool_caller.interruptions import CALLS, interrupt, kill, preempt, through_gateway

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("llama"), pytest.mark.timeout(600)]

CHECKPOINT = ROOT / "build/tools/tool_caller"
MODEL = "caller"
SLOTS = 2
FEW_STEPS = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tools")


@pytest.fixture(scope="module")
def models(folder):
    (models := folder / "models").mkdir()
    convert = [sys.executable, ROOT / "scripts/convert_to_gguf.py", CHECKPOINT]
    env = os.environ | {"PYTHONPATH": str(TOOLS / "python")}
    subprocess.run([*convert, models / f"{MODEL}.gguf"], env=env, check=True)
    return models


@pytest.fixture(scope="module")
def server(folder, models):
    model = models / f"{MODEL}.gguf"
    with LlamaServer(folder, model=model, alias=MODEL, parallel=SLOTS, ctx_size=4096) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(folder, server):
    with Cluster(folder) as cluster:
        cluster.add_gateway()
        server.attach(cluster, tokenizer=CHECKPOINT, report_interval_ms=0)
        yield cluster


@pytest.fixture(scope="module")
def ask(cluster):
    return through_gateway(cluster.gateways[0].url, MODEL)


def test_an_urgent_request_cuts_into_calls_that_then_end_as_if_undisturbed(cluster, server, ask):
    disturb = preempt(cluster, server, ask)
    cuts = (interrupt(cluster, server, ask, CALLS, SLOTS, disturb) for _ in range(8))
    # A step of this model is shorter than a time slice, so a busy machine can add dozens.
    assert any(cut.steps_waited <= FEW_STEPS for cut in cuts)


@pytest.mark.parametrize("part", ["worker", "scheduler"])
def test_calls_outlive_the_death_of_a_part(cluster, server, ask, part):
    parts = {"worker": cluster.workers["llama"], "scheduler": cluster.scheduler}
    interrupt(cluster, server, ask, CALLS, SLOTS, kill(parts[part]))


def test_a_router_joins_and_its_model_calls_tools(models, tmp_path):
    with (
        LlamaServer(tmp_path, models_dir=models, parallel=SLOTS) as router,
        Cluster(tmp_path) as own,
    ):
        router.attach(own, tokenizer=CHECKPOINT)
        assert own.state(MODEL).workers[0].max_sequences == SLOTS
        messages = [{"role": "user", "content": script.question(script.CITIES[0])}]
        answer = own.client.generate(messages=messages, tools=script.TOOLS, temperature=0).result()
    assert [call.name for call in answer.tool_calls] == ["plan_trip", "book_room"]
