"""Through transformers' model code too, greedy answers in float32 equal transformers'."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.models.backends import (
    GREEDY,
    generate,
    load,
    logits,
    pair_makers,
    settings_for,
    shuffled_tables,
)
from tests.support.models.checkpoints import (
    GPT2,
    OTHER_FAMILIES,
    WINDOW_TOKENS,
    random_prompt,
    reference_answer,
    reference_logits,
    write_checkpoint,
)
from worker_runtime.backend import Slice

PROMPTS = [random_prompt(length) for length in (1, 7, 17, 90)]
slow = pytest.mark.slow


@pytest.mark.parametrize("family", [*OTHER_FAMILIES, "gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    ("chunk", "block"),
    [(33, 7), pytest.param(1, 16, marks=slow), pytest.param(999, 1, marks=slow)],
)
def test_a_mixed_batch_in_chunks_and_past_the_window(tiny, family, chunk, block):
    answers = generate(load(tiny(family), block_tokens=block), PROMPTS, 8, chunk_tokens=chunk)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        expected = reference_logits(tiny(family), prompt + answer[:-1])[len(prompt) - 1 :]
        assert answer == expected.argmax(1).tolist()
    assert len(set(answers[-1])) >= 4, "so plain an answer would hide a fault"


@slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_a_prompt_of_several_passes_answers_as_generate_does(tiny, family):
    prompts = [random_prompt(3), random_prompt(1100)]
    expected = [reference_answer(tiny(family), prompt, 30) for prompt in prompts]
    assert generate(load(tiny(family), kv_tokens=2048), prompts, 30) == expected


def test_what_lies_before_every_window_changes_nothing(tiny):
    backend, prompt = load(tiny("mistral")), PROMPTS[-1]
    reach = 2 * (WINDOW_TOKENS - 1) + 1  # of two layers

    def last_logits(kept):
        tokens = [0] * (90 - kept) + prompt[-kept:]
        return logits(backend, [Slice(tokens, 0, range(6), GREEDY)])

    torch.testing.assert_close(last_logits(reach), last_logits(90))
    assert not torch.allclose(last_logits(reach - 1), last_logits(90), atol=1e-5)


@slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        (
            "gemma3",
            {"text_config": {"hidden_size": 32, "head_dim": 8}, "tie_word_embeddings": True},
        ),
    ],
    ids=str,
)
def test_logits_of_variants(tmp_path, family, config):
    backend, prompt = load(write_checkpoint(tmp_path, family, **config)), PROMPTS[-1]
    actual = logits(backend, [Slice(prompt, 0, shuffled_tables(backend, [90])[0], GREEDY)])
    torch.testing.assert_close(actual, reference_logits(tmp_path, prompt)[-1:], atol=1e-4, rtol=0)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [9.0] * 6}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}


@slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 64}),
        ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 32}),
        ("llama", {"sliding_window": 64}),  # which its masks ignore, and its cache does not
    ],
    ids=["longrope", "dynamic", "yarn", "half a window"],
)
def test_the_context_ends_where_exactness_does(tmp_path, family, config):
    backend = load(write_checkpoint(tmp_path, family, **config))
    assert backend.card.context_tokens == 64
    prompts = [random_prompt(3), random_prompt(58)]
    assert generate(backend, prompts, 6) == [reference_answer(tmp_path, p, 6) for p in prompts]


@slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
@pytest.mark.parametrize(("dtype", "error"), [("float16", 0.03), ("bfloat16", 0.25)])
def test_half_precision_is_near_float32(tiny, family, dtype, error):
    backend, prompt = load(tiny(family), dtype=dtype), PROMPTS[2]
    actual = logits(backend, [Slice(prompt, 0, [3, 1], GREEDY)])
    expected = reference_logits(tiny(family), prompt)[-1:]
    torch.testing.assert_close(actual, expected, atol=error, rtol=0)


@slow
def test_a_pair_steps_one_model_on_two_threads(tiny):
    makers = pair_makers(*[settings_for(tiny("mistral"))] * 2)
    backends = [make() for make in makers.values()]
    assert backends[0].model is backends[1].model
    with ThreadPoolExecutor(2) as threads:
        answers = threads.map(lambda b, p: generate(b, [p], 40), backends, PROMPTS[2:])
    assert list(answers) == [[reference_answer(tiny("mistral"), p, 40)] for p in PROMPTS[2:]]


@slow
def test_gpt2():
    backend = load(GPT2)
    tokenizer = Tokenizer.from_str(backend.card.tokenizer.tokenizer_json)
    texts = ["The capital of France is", "In a shocking finding, scientists discovered a herd of"]
    prompts = [tokenizer.encode(text).ids for text in texts]
    expected = [reference_answer(GPT2, prompt, 16) for prompt in prompts]
    assert generate(backend, prompts, 16, chunk_tokens=4) == expected
    assert (backend.card.context_tokens, backend.card.eos_token_ids) == (1024, (50256,))
