import math

import pytest

from benchmarks.gpu.results import Results


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path)


def line(results, words):
    lines = (results.folder / "report.md").read_text().splitlines()
    return next(line for line in lines if words in line)


@pytest.mark.parametrize(
    ("theirs", "end"),
    [(750, "| 4.00 | at least 4 times | met |"), (800, "| 3.75 | at least 4 times | **missed** |")],
)
def test_a_figure_is_judged_as_soon_as_its_baseline_comes(results, theirs, end):
    results.add(1, "mixed", {"tokens_per_s": 3000})
    assert line(results, "2,900").endswith("| met |")
    assert line(results, "transformers").endswith("not measured |  | at least 4 times |  |")
    results.add(1, "generate", {"tokens_per_s": theirs})
    assert line(results, "transformers:").endswith(end)


def test_a_baseline_from_another_run_does_not_count(results):
    results.add(1, "generate", {"tokens_per_s": 1})
    results.add(2, "mixed", {"tokens_per_s": 3000})
    assert "transformers: not measured" in line(results, "transformers:")
    assert line(results, "cuDNN off")  # the earlier run is still reported


def test_logits_that_are_not_numbers_miss_their_target(results):
    results.add(1, "logits", {"transformers_error": 0.01, "error": math.nan})
    assert line(results, "float32").endswith("**missed** |")


def test_a_variant_is_set_beside_the_split_with_the_same_lending(results):
    results.add(1, "split", {"tokens_per_s": 100, "unlent_tokens_per_s": 200})
    results.add(1, "split-connections", {"tokens_per_s": 150, "unlent_tokens_per_s": 150})
    assert line(results, "split: 100").endswith("| met |")
    assert line(results, "split: 200").endswith("| **missed** |")
