import pytest

from baton.cli.service import ProcessSettings
from baton_cli.commands.local import up
from baton_cli.local import machine
from baton_cli.local.cluster import LocalCluster
from baton_cli.local.plan import UpSettings, divide_resources, plan_processes
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings
from tests.support.commands import baton
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import WorkerSettings


def plan(workers, *, gpus=0, cores=8, **settings):
    names = [f"w{index}" for index in range(workers)]
    return divide_resources(WorkerSettings(**settings), names, gpus=gpus, cores=cores)


@pytest.mark.parametrize(
    ("workers", "gpus", "device", "expected"),
    [
        (2, 4, "auto", [("cuda:0", 1), ("cuda:1", 1)]),
        (3, 2, "cuda", [("cuda:0", 0.5), ("cuda:1", 1), ("cuda:0", 0.5)]),
        (2, 4, "cuda:3", [("cuda:3", 0.5), ("cuda:3", 0.5)]),
        (2, 4, "cpu", [("cpu", 0.5), ("cpu", 0.5)]),
        (2, 0, "auto", [("auto", 0.5), ("auto", 0.5)]),
    ],
)
def test_workers_get_their_own_gpu_or_a_share_of_memory(workers, gpus, device, expected):
    assert [(w.device, w.memory_share) for w in plan(workers, gpus=gpus, device=device)] == expected


def test_a_given_memory_share_is_what_the_workers_of_a_device_get_together():
    assert [w.memory_share for w in plan(2, gpus=1, memory_share=0.5)] == [0.25, 0.25]


APART = ["decode --name decode-0", "prefill --name prefill-0"]


@pytest.mark.parametrize(
    ("gpus", "device", "size", "expected"),
    [
        (1, "auto", {}, ["decode --name decode-0 --mixed"]),
        (4, "cuda:3", {}, ["decode --name decode-0 --mixed"]),
        (1, "auto", {"one_gpu": "split"}, ["pair"]),
        (1, "auto", {"one_gpu": "processes"}, APART),
        (1, "auto", {"prefill": 0}, ["decode --name decode-0 --mixed"]),
        (1, "auto", {"prefill": 2}, [*APART, "prefill --name prefill-1"]),
        (2, "auto", {}, APART),
        (0, "auto", {}, APART),
    ],
)
def test_two_workers_that_would_share_a_gpu_become_one_process(gpus, device, size, expected):
    processes = plan_processes(
        WorkerSettings(device=device), UpSettings(**size), gpus=gpus, cores=8
    )
    assert [" ".join(process.arguments) for process in processes] == expected


def test_a_pair_gets_the_whole_gpu_and_counts_as_two_workers(monkeypatch):
    monkeypatch.setattr(machine, "count_gpus", lambda: 1)
    settings = (
        ServerSettings(port=0, http_port=0),
        CoreSettings(),
        WorkerSettings(),
        ProcessSettings(),
    )
    pair = PairSettings(decode_sms=40)
    cluster = LocalCluster(*settings, prefill=1, decode=1, log=print, one_gpu="split", pair=pair)
    scheduler, process = (child._environment for child in cluster.children)
    assert scheduler["BATON_EXPECT_WORKERS"] == "2"
    assert (process["BATON_DEVICE"], process["BATON_MEMORY_SHARE"]) == ("cuda:0", "1.0")
    assert (process["BATON_DECODE_SMS"], "BATON_NAME" in process) == ("40", False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "decode-0"),
        (["--decode-sms=40"], "pair"),
        (["--decode-sms=40", "--one-gpu=mixed"], "decode-0"),
    ],
)
def test_up_splits_one_gpu_only_when_asked_and_passes_lending_on(monkeypatch, flags, expected):
    clusters = []
    monkeypatch.setattr(machine, "count_gpus", lambda: 1)
    monkeypatch.setattr(up, "_serve", lambda cluster, *_: clusters.append(cluster))
    monkeypatch.setattr(up, "run_until_signal", lambda _: True)
    monkeypatch.setattr(up.logging, "basicConfig", lambda **_: None)
    assert baton("up", "--port=0", "--http-port=0", "--no-lending", *flags).status == 0
    children = clusters[0].children
    assert [child.name for child in children] == ["scheduler", expected]
    assert [child._environment["BATON_LENDING"] for child in children] == ["False", "False"]


def test_cores_are_shared_out_unless_threads_are_given():
    assert [w.threads for w in plan(3, cores=8)] == [3, 3, 2]
    assert [w.threads for w in plan(3, cores=2)] == [1, 1, 1]
    assert [w.threads for w in plan(2, cores=2, threads=4)] == [4, 4]
