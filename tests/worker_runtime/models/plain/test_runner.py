import pytest
import torch

from tests.support.models.backends import generate, load
from tests.support.models.tiny_gpu import SETTINGS
from worker_runtime.models.plain import ops, runner


@pytest.mark.skipif(not ops._is_x86(), reason="weights are packed only on x86")
def test_a_cpu_serves_without_packed_weights_that_are_wrong(tiny_model, monkeypatch, caplog):
    expected = generate(load(tiny_model, fast_paths="none", **SETTINGS), [[1, 2, 3]], 4)
    for module in (ops, runner):
        monkeypatch.setattr(module, "pack", torch.neg)
    assert generate(load(tiny_model, **SETTINGS), [[1, 2, 3]], 4) == expected
    assert "without fast path packed-weights (wrong: " in caplog.text
    assert "off by 200.0%" in caplog.text
