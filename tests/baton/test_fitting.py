import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.costs import StepCosts, StepShape
from baton.profile import fit_costs, load_profile

TRUTH = load_profile("h100-llama3-8b").costs
SHAPES = [StepShape(n, n * context) for n in (1, 8, 64, 256) for context in (256, 1024, 4096)] + [
    StepShape().with_chunk(start, start + n) for n in (128, 256, 512, 4096) for start in (0, 8192)
]
SAMPLES = [(shape, TRUTH.step_ms(shape)) for shape in SHAPES]


def test_exact_samples_give_both_branches_of_the_roofline_back():
    assert dataclasses.astuple(fit_costs(SAMPLES)) == pytest.approx(dataclasses.astuple(TRUTH))


@pytest.mark.parametrize("wrong_ms", [0.05, 900.0, 0.0, -1.0, math.nan, math.inf])
def test_outliers_hardly_move_the_fit(wrong_ms):
    costs = fit_costs([*SAMPLES, (SHAPES[0], wrong_ms), (SHAPES[-3], wrong_ms)])
    assert [costs.step_ms(s) for s in SHAPES] == pytest.approx([ms for _, ms in SAMPLES], rel=0.02)


def test_few_samples_give_the_simplest_costs_that_explain_them():
    assert fit_costs([]) == StepCosts()
    assert fit_costs([(StepShape(1, 100), 4.0)] * 3).memory_ms == pytest.approx(4)
    line = fit_costs([(StepShape(1, 100), 4.0), (StepShape().with_chunk(0, 101), 14.0)])
    assert line.step_ms(StepShape().with_chunk(0, 201)) == pytest.approx(24)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.builds(StepShape, *[st.integers(0, 2**32)] * 4), st.floats())))
def test_any_samples_give_finite_costs_of_at_least_zero(samples):
    assert all(0 <= cost < math.inf for cost in dataclasses.astuple(fit_costs(samples)))
