"""The whole GPU path but for CUDA itself, against transformers and the CPU path."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support.models.backends import GREEDY, generate, load, logits, shuffled_tables, step
from tests.support.models.checkpoints import (
    random_prompt,
    reference_answer,
    reference_logits,
)
from tests.support.models.kernels import load_with_kernels, torchs_attention
from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.gpu import runner as gpu_runner
from worker_runtime.models.gpu.dense_context import DenseContext

# The rows that pad a graph hold garbage.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("llama", marks=pytest.mark.slow),
        pytest.param("qwen2", marks=pytest.mark.slow),
        "qwen3",
    ],
)
def test_greedy_tokens_equal_transformers(checkpoints, family):
    dense = DenseContext((8,), (4,), torchs_attention)
    backend, platform = load_with_kernels(checkpoints[family], {"dense": dense}, block_tokens=3)
    prompts = [random_prompt(length) for length in (2, 5, 17)]
    one, two, three = shuffled_tables(backend, [4, 7, 18])
    starts = [Slice(prompts[0], 0, one, GREEDY), Slice(prompts[1], 0, two, GREEDY)]
    steps = [
        [*starts, Slice(prompts[2][:9], 0, three, None)],
        [fed(2, one, 0), fed(5, two, 1), Slice(prompts[2][9:], 9, three, GREEDY)],
        [fed(17, three, 2), fed(3, one, 0), fed(6, two, 1)],
    ]
    platform.replayed_rows.clear()
    a, b, c = (reference_answer(checkpoints[family], prompt, 3) for prompt in prompts)
    expected = [[a[0], b[0]], [a[1], b[1], c[0]], [c[1], a[2], b[2]]]
    assert [step(backend, slices) for slices in steps] == expected
    assert platform.replayed_rows == [16, 4]  # a step with a far context takes no graph


def fed(start, table, index):
    return Slice([0], start, table, GREEDY, fed_from=index)


@pytest.mark.slow
def test_a_padded_replay_writes_only_its_own_slots(checkpoints):
    backend, platform = load_with_kernels(checkpoints["qwen3"])
    backend.kv.cache.fill_(torch.nan)
    step(backend, [Slice([block], 0, [block], GREEDY) for block in (3, 5, 9)])
    assert platform.replayed_rows[-1] == 4
    written = ~backend.kv.cache.isnan().transpose(0, 2).flatten(2).all(dim=2)
    assert written.nonzero().tolist() == [[0, 3], [0, 5], [0, 9]]


@pytest.mark.slow
def test_float16_logits_are_near_the_reference(checkpoints):
    backend, _ = load_with_kernels(checkpoints["qwen3"], dtype="float16")
    prompt, [table] = random_prompt(9), shuffled_tables(backend, [9])
    chunk = logits(backend, [Slice(prompt[:8], 0, table, GREEDY)])
    decode = logits(backend, [Slice(prompt[8:], 8, table, GREEDY)])
    expected = reference_logits(checkpoints["qwen3"], prompt)[-2:]
    torch.testing.assert_close(torch.cat([chunk, decode]), expected, atol=0.03, rtol=0)


@pytest.mark.slow
def test_sampled_tokens_equal_the_cpus_when_no_graph_fits(checkpoints, monkeypatch):
    monkeypatch.setattr(gpu_runner.GpuRunner, "_graph_for", lambda self, plan: None)
    backend, platform = load_with_kernels(checkpoints["qwen3"], max_sequences=2, block_tokens=1)
    prompts, samplings = [random_prompt(6), random_prompt(8)], [Sampling(2, 30, 0.9, 7)] * 2
    platform.replayed_rows.clear()
    expected = generate(load(checkpoints["qwen3"]), prompts, 2, samplings=samplings)
    assert generate(backend, prompts, 2, samplings=samplings) == expected
    assert platform.replayed_rows == []
