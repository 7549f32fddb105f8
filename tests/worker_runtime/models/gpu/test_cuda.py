"""What only a GPU can show. test_kv_pool.py has the tests of CUDA IPC and pinned memory."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.backends import GREEDY, generate, load, logits, shuffled_tables
from tests.support.checkpoints import (
    FAMILIES,
    random_prompt,
    reference_answer,
    reference_logits,
    write_checkpoint,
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


WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}


def test_bfloat16_with_tuned_kernels_is_as_near_float32_as_transformers_is(tmp_path):
    from transformers import AutoModelForCausalLM

    model = write_checkpoint(tmp_path, "qwen3", **WIDE)
    backend = load(model, device="cuda", kv_tokens=8192, max_sequences=8)
    # A plain chunk, one with a far context, one that fits a graph, and then decodes.
    ends = list(itertools.accumulate([2048, 1900, 100, *[1] * 16]))
    prompt, [table] = random_prompt(ends[-1]), shuffled_tables(backend, ends[-1:])
    chunks = [Slice(prompt[a:b], a, table, GREEDY) for a, b in itertools.pairwise([0, *ends])]
    ours = torch.cat([logits(backend, [chunk]) for chunk in chunks])
    last = torch.tensor(ends) - 1
    exact = reference_logits(model, prompt)[last]
    rounded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).cuda()
    theirs = rounded(torch.tensor([prompt]).cuda()).logits[0, last].float().cpu()
    assert (ours - exact).norm(dim=1).max() < 2 * (theirs - exact).norm(dim=1).max()
