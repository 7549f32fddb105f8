"""In float32, greedy answers equal transformers'."""

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.models.backends import GREEDY, generate, load, logits, shuffled_tables, step
from tests.support.models.checkpoints import (
    FAMILIES,
    SMOLLM2,
    random_prompt,
    reference_answer,
    reference_logits,
    write_checkpoint,
)
from worker_runtime.backend import Sampling, Slice

PROMPTS = [random_prompt(length) for length in (1, 7, 16, 17, 90)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("chunk", "block"), [(1, 16), (5, 1), (16, 7), (33, 16), (999, 128)])
def test_a_mixed_batch_for_any_chunk_and_block_size(checkpoints, family, chunk, block):
    backend = load(checkpoints[family], block_tokens=block)
    expected = [reference_answer(checkpoints[family], prompt, 12) for prompt in PROMPTS]
    assert generate(backend, PROMPTS, 12, chunk_tokens=chunk) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_answers_are_varied_and_depend_on_distant_context(checkpoints, family):
    prompt = PROMPTS[-1]
    answer, other = generate(load(checkpoints[family]), [prompt, [0] * 16 + prompt[16:]], 12)
    assert len(set(answer)) >= 8
    assert answer != other


def test_a_prompt_of_several_passes_beside_short_ones(checkpoints):
    prompts = [random_prompt(3), random_prompt(1300), random_prompt(4)]
    expected = [reference_answer(checkpoints["llama"], prompt, 4) for prompt in prompts]
    assert generate(load(checkpoints["llama"], kv_tokens=2048), prompts, 4) == expected


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True, "num_key_value_heads": 1, "rms_norm_eps": 0.01}),
    ],
)
def test_logits_with_optional_biases(tmp_path, family, config):
    backend = load(write_checkpoint(tmp_path, family, **config))
    prompt, [table] = PROMPTS[-1], shuffled_tables(backend, [90])
    actual = logits(backend, [Slice(prompt, 0, table, GREEDY)])
    torch.testing.assert_close(actual, reference_logits(tmp_path, prompt)[-1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "error"), [("float16", 0.03), ("bfloat16", 0.25)])
def test_half_precision_is_near_float32(checkpoints, dtype, error):
    backend = load(checkpoints["qwen3"], dtype=dtype)
    prompt, [table] = PROMPTS[2], shuffled_tables(backend, [16])
    assert step(backend, [Slice(prompt[:-1], 0, table, None)]) == []
    actual = logits(backend, [Slice(prompt[-1:], 15, table, GREEDY)])
    expected = reference_logits(checkpoints["qwen3"], prompt)[-1:]
    torch.testing.assert_close(actual, expected, atol=error, rtol=0)


def test_two_slices_may_write_one_shared_block_and_a_step_may_be_repeated(checkpoints):
    backend = load(checkpoints["qwen2"])
    prompts = [PROMPTS[2] + [1, 2], PROMPTS[2] + [3, 4, 5]]
    slices = [Slice(prompt, 0, [9, own], GREEDY) for own, prompt in enumerate(prompts)]
    expected = [reference_answer(checkpoints["qwen2"], prompt, 1)[0] for prompt in prompts]
    assert [step(backend, slices), step(backend, slices)] == [expected, expected]


def test_a_sampled_answer_is_the_same_alone_in_a_batch_and_recomputed(checkpoints):
    backend, sampling = load(checkpoints["llama"]), Sampling(1.2, 50, 0.95, seed=-3)
    [alone] = generate(backend, [PROMPTS[1]], 20, samplings=[sampling])
    mates = [Sampling(1, seed=1), sampling, GREEDY, sampling, Sampling(0.5, top_p=0.5)]
    assert generate(backend, PROMPTS, 20, chunk_tokens=4, samplings=mates)[1] == alone
    assert generate(backend, [PROMPTS[1] + alone[:9]], 11, samplings=[sampling]) == [alone[9:]]
    assert alone[:12] != reference_answer(checkpoints["llama"], PROMPTS[1], 12)


@pytest.mark.parametrize(
    ("max_tokens", "chunk", "block"),
    [
        (4, 6, 16),
        pytest.param(40, 999, 5, marks=pytest.mark.slow),
        pytest.param(40, 1, 32, marks=pytest.mark.slow),
    ],
)
def test_smollm2(max_tokens, chunk, block):
    backend = load(SMOLLM2, block_tokens=block)
    tokenizer = Tokenizer.from_str(backend.card.tokenizer.tokenizer_json)
    texts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return"]
    prompts = [tokenizer.encode(text).ids for text in texts]
    answers = generate(backend, prompts, max_tokens, chunk_tokens=chunk)
    assert answers == [reference_answer(SMOLLM2, prompt, max_tokens) for prompt in prompts]
    assert tokenizer.decode(answers[0]).startswith(" Paris")
