"""The whole GPU path but for CUDA itself, against transformers and the CPU path."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support.backends import GREEDY, generate, load, logits, shuffled_tables, step
from tests.support.checkpoints import (
    random_prompt,
    reference_answer,
    reference_logits,
    write_checkpoint,
)
from tests.support.kernels import load_with_kernels, torchs_attention
from worker_runtime.backend import Sampling, Slice
from worker_runtime.kernels import thin
from worker_runtime.models import gpu_runner
from worker_runtime.models.dense_context import DenseContext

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
    backend, platform = load_with_kernels(checkpoints[family], block_tokens=3)
    prompts = [random_prompt(length) for length in (2, 5, 19)]
    answers = generate(backend, prompts, 3, chunk_tokens=11)
    assert answers == [reference_answer(checkpoints[family], prompt, 3) for prompt in prompts]
    # Two decodes and a chunk, then three decodes, then the last alone.
    assert platform.replayed_rows[-3:] == [16, 4, 1]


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


@pytest.mark.slow
def test_the_variants_that_start_up_may_choose_give_the_same_tokens(tmp_path):
    model = write_checkpoint(tmp_path, "llama", hidden_size=144, num_hidden_layers=1)
    tiling = thin.Tiling(64, 16, 4, 2)
    variants = {
        "products": {(176, 144, True): tiling, (144, 144, False): tiling},
        "dense": DenseContext((8, 16), (64,), torchs_attention),
    }
    backend, _ = load_with_kernels(model, variants)
    prompt = random_prompt(78)
    assert generate(backend, [prompt], 2) == [reference_answer(model, prompt, 2)]
