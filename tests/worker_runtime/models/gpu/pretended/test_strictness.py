"""The pretended GPU refuses what a real one would, or the other tests here would show little."""

import pytest
import torch

from worker_runtime.kernels import activation, norm
from worker_runtime.models.gpu.lane import CudaLane

DEVICE = torch.device("cuda", 0)


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


def capture(run):
    return CudaLane(DEVICE).capture(run)


def read_before_the_copy_ends():
    torch.empty(2, pin_memory=True).copy_(ones(2), non_blocking=True).tolist()


def use_on_another_stream():
    made = ones(2)
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        made + 1


def replay_over_freed_memory():
    held = [ones(2)]
    replay = capture(lambda: held[0] + 1)
    held.clear()
    replay()


@pytest.mark.parametrize(
    ("misuse", "said"),
    [
        (lambda: ones(2) + torch.ones(2), "same device"),
        (lambda: ones(2).numpy(), "to numpy"),
        (lambda: ones(2).index_select(0, 5 * ones(1).long()), "device-side assert"),
        (lambda: activation.swiglu(torch.ones(1, 4)), "cpu tensor"),
        (lambda: norm.add_norm(ones(1, 64), ones(1, 64), ones(1), 1), "illegal memory access"),
        (lambda: capture(lambda: ones(1).item()), "stream is capturing"),
        (lambda: capture(lambda: torch.ones(1).to(DEVICE)), "stream is capturing"),
        (read_before_the_copy_ends, "a race"),
        (use_on_another_stream, "a race"),
        (replay_over_freed_memory, "was freed"),
    ],
)
def test_misuse_is_refused(misuse, said):
    with pytest.raises(Exception, match=said):
        misuse()


def test_a_replay_reads_the_captured_addresses_and_runs_no_python():
    first = ones(2)
    inputs = [first, 2]
    replay = capture(lambda: inputs[0] * inputs[1])
    first.fill_(3)
    inputs[:] = [ones(2), 100]
    assert replay().tolist() == [6, 6]
