from types import SimpleNamespace

import pytest

from baton.costs import StepCosts, StepShape
from baton.profile import load_profile
from decode_worker import DecodeSettings
from prefill_worker import PrefillSettings
from worker_runtime import calibration
from worker_runtime.settings import ModelSettings

GPU = load_profile("h100-llama3-8b").costs
CPU = StepCosts(memory_ms=30, memory_token_ms=2.5, context_token_ms=0.002, pair_ms=0.001)


class ClockedBackend:
    """Its steps move a clock of its own on, by what the costs say."""

    def __init__(self, costs, blocks, monkeypatch):
        self.costs, self.now_s, self.shapes = costs, 0.0, []
        self.kv = SimpleNamespace(blocks=blocks)
        self.card = SimpleNamespace(context_tokens=8192)
        monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=lambda: self.now_s))

    def launch(self, slices):
        assert max(block for item in slices for block in item.blocks) < self.kv.blocks
        start, tokens = slices[0].start, len(slices[0].token_ids)
        decodes = StepShape(len(slices), len(slices) * (start + 1))
        shape = decodes if tokens == 1 else StepShape().with_chunk(start, start + tokens)
        self.shapes.append(shape)
        self.now_s += self.costs.step_ms(shape) / 1000
        return lambda: None


@pytest.mark.parametrize("truth", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_brief_calibration_predicts_steps_that_it_never_ran(truth, monkeypatch):
    backend = ClockedBackend(truth, 10_000, monkeypatch)
    costs = calibration.calibrate(backend, ModelSettings())
    mixed = StepShape(32, 32 * 700).with_chunk(1000, 1600)
    assert costs.step_ms(mixed) == pytest.approx(truth.step_ms(mixed), rel=0.15)
    assert backend.now_s < 2


@pytest.mark.parametrize("truth", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_prefill_worker_that_is_not_lent_times_no_decode(truth, monkeypatch):
    backend = ClockedBackend(truth, 10_000, monkeypatch)
    costs = calibration.calibrate(backend, PrefillSettings(lending=False))
    assert not any(shape.decodes for shape in backend.shapes)
    chunk = StepShape().with_chunk(4000, 5000)
    assert costs.step_ms(chunk) == pytest.approx(truth.step_ms(chunk), rel=0.15)


@pytest.mark.parametrize("truth", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_decode_worker_that_is_not_lent_still_knows_what_recomputing_costs(truth, monkeypatch):
    backend = ClockedBackend(truth, 10_000, monkeypatch)
    costs = calibration.calibrate(backend, DecodeSettings(lending=False))
    chunks = [shape for shape in backend.shapes if shape.chunk_tokens]
    assert all(shape == StepShape().with_chunk(0, shape.chunk_tokens) for shape in chunks)
    for shape in (StepShape(64, 64 * 1000), StepShape().with_chunk(0, 1500)):
        assert costs.step_ms(shape) == pytest.approx(truth.step_ms(shape), rel=0.15)


def test_it_stays_within_a_pool_of_one_block(monkeypatch):
    costs = calibration.calibrate(ClockedBackend(CPU, 1, monkeypatch), ModelSettings())
    assert costs.step_ms(StepShape(1, 1)) == pytest.approx(32.5, rel=0.01)
