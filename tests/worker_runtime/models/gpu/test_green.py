import pytest
import torch

from worker_runtime.backend import LoadError
from worker_runtime.fast_paths import parse_fast_paths
from worker_runtime.models.checks.in_use import PathsInUse
from worker_runtime.models.gpu import green

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda", 0)


def all_sms():
    return torch.cuda.get_device_properties(DEVICE).multi_processor_count


@pytest.mark.parametrize("paths", ["green-contexts", "cublas-sm-target"])
def test_the_two_lanes_divide_the_sms(paths):
    lanes = green.split_lanes(PathsInUse(DEVICE, parse_fast_paths(paths)), 8)
    assert [lane.sms for lane in lanes] == [8, all_sms() - 8]


def test_without_green_contexts_both_get_the_whole_gpu_and_it_says_so(caplog):
    lanes = green.split_lanes(PathsInUse(DEVICE, frozenset()), 8)
    assert [lane.sms for lane in lanes] == [all_sms()] * 2
    assert "the GPU is not split" in caplog.text


def test_decode_may_not_take_every_sm():
    with pytest.raises(LoadError, match=f"--decode-sms {all_sms()} .* at most {all_sms() - 8}"):
        green.choose_decode_sms(DEVICE, all_sms())
    assert green.choose_decode_sms(DEVICE, 8) == 8
