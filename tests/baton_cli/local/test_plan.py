import pytest

from baton_cli.local.plan import share_out
from worker_runtime.settings import WorkerSettings


def plan(workers, *, gpus=0, cores=8, **settings):
    names = [f"w{index}" for index in range(workers)]
    return share_out(WorkerSettings(**settings), names, gpus=gpus, cores=cores)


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


def test_cores_are_shared_out_unless_threads_are_given():
    assert [w.threads for w in plan(3, cores=8)] == [3, 3, 2]
    assert [w.threads for w in plan(3, cores=2)] == [1, 1, 1]
    assert [w.threads for w in plan(2, cores=2, threads=4)] == [4, 4]
