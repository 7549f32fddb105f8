from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.models.backends import GREEDY, generate, pair_makers, settings_for, step
from tests.support.models.checkpoints import random_prompt, reference_answer
from worker_runtime.backend import Slice


def load(model, **settings):
    settings = settings_for(model, dtype="float32", **settings)
    makers = pair_makers(settings, settings)
    return makers["prefill"](), makers["decode"]()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_step_at_once_on_one_copy_of_the_weights_and_hand_kv_over(checkpoints, device):
    model, prompt = checkpoints["llama"], random_prompt(20)
    prefill, decode = load(model, device=device, max_sequences=4, batch_tokens=20)
    assert prefill.model is decode.model
    assert prefill.kv.blocks == decode.kv.blocks == 64
    expected = reference_answer(model, prompt, 4)

    def answer(backend):
        backend.runner.enter()
        return generate(backend, [prompt], 4)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(answer, (prefill, decode))) == [[expected]] * 2

    [first] = step(prefill, [Slice(prompt, 0, [3, 1], GREEDY)])
    decode.kv.scatter(decode.kv.attach(prefill.kv.share()).gather([3, 1]), [8, 9])
    assert [first, *step(decode, [Slice([first], 20, [8, 9], GREEDY)])] == expected[:2]
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.default_stream())


def test_a_pool_sized_from_memory_goes_mostly_to_decode(checkpoints):
    prefill, decode = load(checkpoints["llama"], kv_tokens=None, max_sequences=2)
    assert decode.kv.blocks == 3 * prefill.kv.blocks
