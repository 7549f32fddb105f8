"""What only a GPU can show. test_kv_pool.py has the tests of CUDA IPC and pinned memory."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.models.backends import GREEDY, generate, load, logits, shuffled_tables
from tests.support.models.checkpoints import (
    FAMILIES,
    random_prompt,
    reference_answer,
    reference_logits,
    write_checkpoint,
)
from tests.support.pretended_cuda import is_pretended
from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.plain import attention

pytestmark = pytest.mark.gpu

# The longest prompt takes three chunks. Steps are a plain chunk, one with a far context, one that
# fits a graph, and then decodes.
LENGTHS, CHUNK_TOKENS, NEW_TOKENS = (1, 7, 16, 17, 300), 100, 12
STEP_TOKENS = (2048, 1900, 100, *[1] * 16)
ON_GPU = {"device": "cuda", "max_sequences": 8}
WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
if is_pretended():
    LENGTHS, CHUNK_TOKENS, NEW_TOKENS, STEP_TOKENS = (1, 2, 3, 4, 9), 3, 3, (16, 15, 5, 1, 1)
    ON_GPU |= {"max_sequences": 5, "batch_tokens": 11}
    WIDE = {"hidden_size": 64, "num_key_value_heads": 1, "max_position_embeddings": 80}
PROMPTS = [random_prompt(length) for length in LENGTHS]


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_give_transformers_tokens_on_another_thread(checkpoints, family, monkeypatch):
    backend = load(checkpoints[family], dtype="float32", **ON_GPU)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    with ThreadPoolExecutor(1) as thread:
        answers = thread.submit(
            generate, backend, PROMPTS, NEW_TOKENS, chunk_tokens=CHUNK_TOKENS
        ).result()
    assert answers == [reference_answer(checkpoints[family], p, NEW_TOKENS) for p in PROMPTS]
    assert len(replays) == 3 + NEW_TOKENS - 1  # three mixed steps, and then decodes alone


def test_sampling_agrees_with_the_cpu_and_compiles_nothing(checkpoints, monkeypatch):
    import triton

    backend = load(checkpoints["qwen3"], dtype="float32", **ON_GPU)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kw: compiled.append(kw))
    samplings = [GREEDY, Sampling(1), Sampling(1, 20), Sampling(2, 0, 0.8), Sampling(1, 9, 0.9, -1)]
    expected = generate(load(checkpoints["qwen3"]), PROMPTS, NEW_TOKENS, samplings=samplings)
    assert generate(backend, PROMPTS, NEW_TOKENS, chunk_tokens=33, samplings=samplings) == expected
    assert compiled == []


def test_bfloat16_with_tuned_kernels_is_as_near_float32_as_transformers_is(tmp_path):
    from transformers import AutoModelForCausalLM

    model = write_checkpoint(tmp_path, "qwen3", **WIDE)
    backend = load(model, kv_tokens=8192, **ON_GPU)
    ends = list(itertools.accumulate(STEP_TOKENS))
    prompt, [table] = random_prompt(ends[-1]), shuffled_tables(backend, ends[-1:])
    chunks = [Slice(prompt[a:b], a, table, GREEDY) for a, b in itertools.pairwise([0, *ends])]
    ours = torch.cat([logits(backend, [chunk]) for chunk in chunks])
    last = torch.tensor(ends) - 1
    exact = reference_logits(model, prompt)[last]
    rounded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).cuda()
    theirs = rounded(torch.tensor([prompt]).cuda()).logits[0, last].float().cpu()
    assert (ours - exact).norm(dim=1).max() < 2 * (theirs - exact).norm(dim=1).max()


def test_plain_attention_holds_few_scores_at_once_and_copies_no_kv_head(checkpoints, monkeypatch):
    model, prompt = checkpoints["llama"], random_prompt(50)
    backend = load(model, dtype="float32", fast_paths="none", **ON_GPU)
    expected = reference_logits(model, prompt)[-1:]
    scores, attend = [], attention.F.scaled_dot_product_attention

    def counting(queries, keys, *rest, **options):
        assert queries.shape[1] == keys.shape[1]
        scores.append(queries.shape[:3].numel() * keys.shape[2])
        return attend(queries, keys, *rest, **options)

    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", counting)
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 4000)
    found = logits(backend, [Slice(prompt, 0, [3, 1, 7, 2], GREEDY)])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert 2000 < max(scores) <= 4000
