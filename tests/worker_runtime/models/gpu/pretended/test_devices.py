import re

import pytest
import torch

from baton_cli.local.machine import count_gpus
from tests.support.pretended_cuda import environment
from worker_runtime.backend import LoadError
from worker_runtime.models import devices
from worker_runtime.models.cuda_driver import Driver

UNUSABLE = [
    ({"driver_cuda": 12040}, "driver is too old: it runs CUDA 12.4, .* built for CUDA 13.0"),
    ({"capability": (6, 1)}, "no code for Pretended GPU, of compute capability 6.1"),
    ({"capability": (12, 0)}, "no code for Pretended GPU, of compute capability 12.0"),
    ({"torch_cuda": None}, "built without CUDA: install a build for CUDA 13.0"),
]


def assert_passed_over(cause, caplog):
    assert devices.choose_device("auto").type == "cpu"
    assert devices.count_usable_gpus() == 0
    with pytest.raises(LoadError, match=cause):
        devices.choose_device("cuda")
    assert re.search(cause, caplog.text)


@pytest.mark.parametrize(("machine", "cause"), UNUSABLE)
def test_a_gpu_that_torch_cannot_use_is_passed_over_with_the_cause(
    gpu, machine, cause, monkeypatch, caplog
):
    vars(gpu).update(machine)
    monkeypatch.setattr(torch.version, "cuda", gpu.torch_cuda)
    assert_passed_over(cause, caplog)


def test_so_is_one_whose_driver_does_not_start(monkeypatch, caplog):
    monkeypatch.setattr(devices, "find_driver", lambda: Driver((13, 0), 0, 803))
    assert_passed_over(r"driver does not start \(CUDA error 803\)", caplog)


def test_so_is_one_that_torch_does_not_see(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_passed_over("cannot start CUDA 13.0", caplog)


def test_a_machine_with_a_driver_and_no_gpu_gets_no_warning(gpu, caplog):
    gpu.gpus = 0
    assert (devices.choose_device("auto").type, count_gpus(), caplog.text) == ("cpu", 0, "")


def test_an_older_minor_version_of_the_driver_and_a_later_gpu_will_do(gpu, monkeypatch):
    gpu.driver_cuda, gpu.torch_cuda, gpu.capability, gpu.gpus = 12020, "12.8", (8, 9), 2
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert devices.choose_device("auto") == torch.device("cuda", 0)
    assert devices.count_usable_gpus() == 2
    with pytest.raises(LoadError, match="cuda:2 is not there"):
        devices.choose_device("cuda:2")
    with pytest.raises(LoadError, match="must be auto"):
        devices.choose_device("gpu")


@pytest.mark.parametrize(("driver_cuda", "usable"), [(13000, 2), (12040, 0)])
def test_baton_up_counts_the_gpus_that_a_worker_would_take(monkeypatch, driver_cuda, usable):
    machine = environment(gpus=2, driver_cuda=driver_cuda)["PRETENDED_CUDA"]
    monkeypatch.setenv("PRETENDED_CUDA", machine)
    assert count_gpus() == usable


def test_a_gpu_without_bfloat16_gets_float16(gpu):
    device = torch.device("cuda", 0)
    assert devices.choose_dtype("auto", device) == torch.bfloat16
    gpu.capability = (7, 5)
    assert devices.choose_dtype("auto", device) == torch.float16
