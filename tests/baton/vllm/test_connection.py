"""The plug-in's admission controller and network thread, with a real scheduler over mutual TLS."""

import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest

from baton.client import Client
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.vllm import connection
from baton.vllm.settings import read_settings
from baton.worker.identity import identity
from tests.support.cluster import Cluster, wait_until
from tests.support.fakes.small_engine import SmallEngine
from tests.support.rigs.secured import OPERATOR, WORKER, Authority, tls_flags

pytestmark = pytest.mark.xdist_group("vllm-network")

_NAMES = count()


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    tls = Authority(folder).issue()
    keys = {"worker_key": WORKER, "operator_key": OPERATOR}
    with Cluster(folder, tls_require_client_cert=True, **keys, **tls_flags(tls)) as cluster:
        cluster.client.close()
        cluster.client = Client(cluster.address, api_key=OPERATOR, tls=tls)
        cluster.wait_ready()
        yield SimpleNamespace(cluster=cluster, tls=tls)


@pytest.fixture
def cluster(secured):
    return secured.cluster


@pytest.fixture
def start(secured, tmp_path):
    engines = []

    def start(key=WORKER, **values):
        (tmp_path / "key").write_text(key)
        section = {"scheduler": secured.cluster.address, "worker_key_file": str(tmp_path / "key")}
        section |= {"silence_timeout_s": 60} | tls_flags(secured.tls) | values
        settings = read_settings({}, {"baton": section})
        name = f"engine-{next(_NAMES)}"
        hello = pb.Hello(
            model={"name": name, "weights": "w", "context_tokens": 2**20, "vocab_size": 1},
            budgets={"kv_blocks": 2**20, "max_sequences": 1, "batch_tokens": 100},
            abilities={"self_paced": True, "no_tokens": True},
        )
        hello.model.block_tokens = 16
        hello.MergeFrom(identity(name, common_pb2.ROLE_MIXED, None))
        engines.append(
            SmallEngine(connection.SchedulerConnection(settings, hello), settings, slots=1)
        )
        engines[-1].name = name
        if key == WORKER:
            wait_until(lambda: engines[-1].network.epoch)
        return engines[-1]

    yield start
    for engine in engines:
        engine.admission.close()


def run_until(engine, condition):
    wait_until(lambda: engine.step() or condition())


def assert_urgent_cuts_in(engine, cluster):
    low = engine.add("low", priority=10)
    run_until(engine, lambda: low.num_output_tokens)
    urgent = engine.add("urgent", max_tokens=2)
    run_until(engine, lambda: urgent.done and low in engine.running)
    assert low.preemptions == cluster.requests(engine.name)["low"].preemptions == 1


def test_an_urgent_request_cuts_in(start, cluster):
    assert_urgent_cuts_in(start(), cluster)


def test_an_observer_shows_what_would_happen(start, cluster):
    engine = start(observe=True)
    low = engine.add("low", priority=10)
    run_until(engine, lambda: any(r.output_tokens for r in cluster.requests(engine.name).values()))
    engine.add("urgent")
    run_until(engine, lambda: cluster.requests(engine.name)["low"].state == "queued")
    assert cluster.requests(engine.name)["low"].preemptions == 1
    assert engine.running == [low]


def test_a_frozen_scheduler_strands_nothing_and_takes_over_again(start, cluster):
    engine = start(silence_timeout_s=0.5)
    cluster.scheduler.freeze()
    try:
        request = engine.add("a", max_tokens=2)
        run_until(engine, lambda: request.done)
        assert engine.network.epoch is None
    finally:
        cluster.scheduler.thaw()
    wait_until(lambda: engine.network.epoch)


def test_a_refused_worker_runs_alone_and_joins_once_its_key_is_mended(
    start, cluster, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(connection, "RETRY_REFUSED_S", 0.2)
    engine = start(key="sk-wrong")
    wait_until(lambda: "UNAUTHENTICATED" in caplog.text)
    request = engine.add("a", max_tokens=2)
    run_until(engine, lambda: request.done)
    assert "sk-wrong" not in caplog.text
    (tmp_path / "key").write_text(WORKER)
    wait_until(lambda: engine.network.epoch)
    assert_urgent_cuts_in(engine, cluster)


def test_it_stays_away_from_the_scheduler_for_an_adapter_and_then_returns(start, cluster):
    engine = start()
    engine.network.stay_away(0.5)
    engine.network.stay_away(1)
    wait_until(lambda: not cluster.state(engine.name).workers)
    request = engine.add("a", max_tokens=2)
    run_until(engine, lambda: request.done)
    wait_until(lambda: engine.network.epoch)
    assert not engine.network.stays_away
    assert_urgent_cuts_in(engine, cluster)


def test_a_drained_engine_goes_on_by_itself(start, cluster):
    engine = start()
    cluster.client.drain(engine.name)
    wait_until(lambda: not engine.network.epoch)
    request = engine.add("a", max_tokens=2)
    run_until(engine, lambda: request.done)
    wait_until(lambda: not cluster.state(engine.name).workers)


def test_the_plug_in_imports_only_what_vllm_requires_too():
    heavy = "{'torch', 'tokenizers', 'typer', 'aiohttp', 'scheduler_svc', 'vllm'}"
    program = (
        f"import sys, baton.vllm.admission, baton.vllm.messages; print({heavy} & {{*sys.modules}})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
