"""What only a GPU can show. test_kv_pool.py has the tests of CUDA IPC and pinned memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.backends import GREEDY, generate, load, logits, shuffled_tables
from tests.support.checkpoints import (
    FAMILIES,
    SMOLLM2,
    random_prompt,
    reference_answer,
    reference_logits,
)
from worker_runtime.backend import Sampling, Slice

pytestmark = pytest.mark.gpu

PROMPTS = [random_prompt(length) for length in (1, 7, 16, 17, 300)]


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_give_transformers_tokens_on_another_thread(checkpoints, family, monkeypatch):
    backend = load(checkpoints[family], device="cuda", dtype="float32", max_sequences=8)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    with ThreadPoolExecutor(1) as thread:
        answers = thread.submit(generate, backend, PROMPTS, 12, chunk_tokens=100).result()
    assert answers == [reference_answer(checkpoints[family], prompt, 12) for prompt in PROMPTS]
    assert len(replays) == 14  # three mixed steps, and then decodes alone


def test_sampling_agrees_with_the_cpu_and_compiles_nothing(checkpoints, monkeypatch):
    import triton

    backend = load(checkpoints["qwen3"], device="cuda", dtype="float32", max_sequences=8)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kw: compiled.append(kw))
    samplings = [GREEDY, Sampling(1), Sampling(1, 20), Sampling(2, 0, 0.8), Sampling(1, 9, 0.9, -1)]
    expected = generate(load(checkpoints["qwen3"]), PROMPTS, 12, samplings=samplings)
    assert generate(backend, PROMPTS, 12, chunk_tokens=33, samplings=samplings) == expected
    assert compiled == []


def test_smollm2_in_bfloat16_is_as_near_float32_as_transformers_is():
    from transformers import AutoModelForCausalLM

    backend = load(SMOLLM2, device="cuda", kv_tokens=None, memory_share=0.25)
    prompt, [table] = list(range(1000, 1400)), shuffled_tables(backend, [400])
    chunks = [Slice(prompt[:384], 0, table, GREEDY)]
    chunks += [Slice([prompt[start]], start, table, GREEDY) for start in range(384, 400)]
    ours = torch.cat([logits(backend, [chunk]) for chunk in chunks])
    exact = reference_logits(SMOLLM2, prompt)[383:]
    rounded = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16).cuda()
    theirs = rounded(torch.tensor([prompt]).cuda()).logits[0, 383:].float().cpu()
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()
