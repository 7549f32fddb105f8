"""Transformers' model code on a GPU, with Baton's Triton attention and with plain torch."""

import pytest

from tests.support.models.backends import assert_refused, generate, load
from tests.support.models.checkpoints import random_prompt, reference_answer

pytestmark = pytest.mark.gpu

PROMPTS = [random_prompt(3), random_prompt(20)]
SMALL = {"device": "cuda", "kv_tokens": 256, "max_sequences": 4, "batch_tokens": 16}


@pytest.mark.parametrize(
    ("family", "fast_paths"), [("gemma2", "triton"), ("gpt_oss", "triton"), ("gemma3", "none")]
)
def test_greedy_answers_equal_transformers(tiny, family, fast_paths):
    backend = load(tiny(family), dtype="float32", fast_paths=fast_paths, **SMALL)
    expected = [reference_answer(tiny(family), prompt, 3) for prompt in PROMPTS]
    assert generate(backend, PROMPTS, 3, chunk_tokens=13) == expected


def test_start_up_compares_the_kernel_that_will_serve(tiny, monkeypatch):
    from worker_runtime.kernels import attention

    attend = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *a, **k: attend(*a, **k | {"softcap": None}))
    assert_refused(tiny("gemma2"), "logits differ", dtype="float32", fast_paths="triton", **SMALL)
