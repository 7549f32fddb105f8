import pytest
import torch

from tests.support.pretended_cuda import driver, faults, graphs, machine, streams


@pytest.fixture(autouse=True)
def gpu():
    """The `Machine`, which a test may change."""
    before = dict(vars(machine()))
    for record in (graphs.replays, streams.launched, driver.sm_targets):
        record.clear()
    yield machine()
    vars(machine()).update(before)
    faults.forget()
    graphs.unended_pools.clear()
    graphs.generator_is_capturing = False
    torch.cuda.set_stream(torch.cuda.default_stream(0))
