from types import SimpleNamespace

import pytest

from baton.costs import StepCosts, StepShape
from baton.profile import load_profile
from worker_runtime import calibration
from worker_runtime.settings import ModelSettings

GPU = load_profile("h100-llama3-8b").costs
CPU = StepCosts(memory_ms=30, memory_token_ms=2.5, context_token_ms=0.002, pair_ms=0.001)


class ClockedBackend:
    """Its steps move a clock of its own on, by what the costs say."""

    def __init__(self, costs, blocks, monkeypatch):
        self.costs, self.now_s = costs, 0.0
        self.kv = SimpleNamespace(blocks=blocks)
        self.card = SimpleNamespace(context_tokens=8192)
        monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=lambda: self.now_s))

    def launch(self, slices):
        assert max(block for item in slices for block in item.blocks) < self.kv.blocks
        start, tokens = slices[0].start, len(slices[0].token_ids)
        decodes = StepShape(len(slices), len(slices) * (start + 1))
        shape = decodes if tokens == 1 else StepShape().with_chunk(start, start + tokens)
        self.now_s += self.costs.step_ms(shape) / 1000
        return lambda: None


@pytest.mark.parametrize("truth", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_brief_calibration_predicts_steps_that_it_never_ran(truth, monkeypatch):
    backend = ClockedBackend(truth, 10_000, monkeypatch)
    costs = calibration.calibrate(backend, ModelSettings())
    mixed = StepShape(32, 32 * 700).with_chunk(1000, 1600)
    assert costs.step_ms(mixed) == pytest.approx(truth.step_ms(mixed), rel=0.15)
    assert backend.now_s < 2


def test_it_stays_within_a_pool_of_one_block(monkeypatch):
    costs = calibration.calibrate(ClockedBackend(CPU, 1, monkeypatch), ModelSettings())
    assert costs.step_ms(StepShape(1, 1)) == pytest.approx(32.5, rel=0.01)
