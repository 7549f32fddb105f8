"""The split of a GPU. Without one, only what happens around the driver's calls can be shown."""

import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from worker_runtime.backend import LoadError
from worker_runtime.models.gpu import green


@pytest.fixture
def gpu_without_bindings(monkeypatch):
    h100 = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: h100)
    for name in ("Stream", "default_stream", "set_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: object())
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    return torch.device("cpu")


def test_without_green_contexts_both_get_the_whole_gpu_and_it_says_so(gpu_without_bindings, caplog):
    assert [lane.sms for lane in green.split_lanes(gpu_without_bindings, None)] == [132, 132]
    assert "cannot split the GPU with green contexts" in caplog.text


def test_decode_may_not_take_every_sm(gpu_without_bindings):
    with pytest.raises(LoadError, match=r"--decode-sms 132 .* at most 124"):
        green.split_lanes(gpu_without_bindings, 132)


@pytest.mark.gpu
def test_the_two_lanes_divide_the_sms():
    device = torch.device("cuda", 0)
    decode, prefill = green.split_lanes(device, 16)
    assert decode.sms == 16
    assert prefill.sms == torch.cuda.get_device_properties(device).multi_processor_count - 16
