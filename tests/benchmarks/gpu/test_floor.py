import pytest

from benchmarks.gpu.floor import STEPS, Shape, floor_ms
from worker_runtime.models.checkpoint.config import BUILT_IN


def test_the_floors_are_those_known_for_an_h100():
    shape = Shape.of(BUILT_IN["llama3-8b"])
    floors_ms = [floor_ms(shape, step, 3001e6 / 2, 795e9) for step in STEPS]
    assert floors_ms == pytest.approx([5.0, 7.9, 16.5, 37.3, 59.5], abs=0.06)
