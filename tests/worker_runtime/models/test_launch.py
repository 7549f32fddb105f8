"""Steps launched ahead, masks, biases, min-p, penalties and logprobs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.models.backends import GREEDY, load, shuffled_tables, step
from tests.support.models.checkpoints import (
    VOCAB_SIZE,
    random_prompt,
    reference_answer,
    reference_logits,
    reference_penalized,
)
from worker_runtime.backend import Sampling, Slice
from worker_runtime.models import staging
from worker_runtime.models.sampling.penalties import penalize


@pytest.fixture(scope="module")
def model(checkpoints):
    return checkpoints["qwen3"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, model):
    return load(model, device=request.param, dtype="float32", max_sequences=4, batch_tokens=12)


def test_a_step_launched_ahead_is_fed_the_tokens_of_the_one_before(backend, model):
    prompts = [random_prompt(length) for length in (3, 4, 2)]
    first, second, late = shuffled_tables(backend, [9, 9, 9])
    expected = [reference_answer(model, prompt, 3) for prompt in prompts]
    one = backend.launch(
        [Slice(prompts[0], 0, first, GREEDY), Slice(prompts[1], 0, second, GREEDY)]
    )
    two = backend.launch(
        [
            Slice([0], 4, second, GREEDY, fed_from=1),
            Slice([0], 3, first, GREEDY, fed_from=0),
            Slice(prompts[2], 0, late, GREEDY),
        ]
    )
    assert one().token_ids == [expected[0][0], expected[1][0]]
    known = Slice([expected[0][1]], 4, first, GREEDY)
    three = backend.launch([known, Slice([0], 2, late, GREEDY, fed_from=2)])
    assert two().token_ids == [expected[1][1], expected[0][1], expected[2][0]]
    assert three().token_ids == [expected[0][2], expected[2][1]]


def test_a_token_that_the_last_step_did_not_sample_is_refused_on_the_host(backend):
    step(backend, [Slice([1], 0, [0], GREEDY)])
    with pytest.raises(IndexError, match="token 1 of a step that sampled 1"):
        backend.launch([Slice([0], 1, [0], GREEDY, fed_from=1)])


def test_logprobs_are_the_models_own_whatever_the_sampling(backend, model):
    prompt = random_prompt(3)
    hot = Sampling(50, top_k=99, seed=1, repetition_penalty=5, logprobs=3)
    samplings = [hot, GREEDY, Sampling(logprobs=0), Sampling(logprobs=20)]
    slices = [Slice(prompt, 0, [i], s, (), prompt, 3) for i, s in enumerate(samplings)]
    tokens, found = backend.launch(slices)()
    expected = reference_logits(model, prompt)[-1].log_softmax(0)
    assert tokens[0] != tokens[1]
    for row, logprobs in zip((0, 2, 3), found, strict=True):
        top, top_ids = expected.topk(samplings[row].logprobs)
        assert logprobs.chosen == pytest.approx(expected[tokens[row]].item(), abs=1e-4)
        assert logprobs.top_token_ids == top_ids.tolist()
        assert logprobs.top == pytest.approx(top.tolist(), abs=1e-4)


def test_a_penalized_answer_is_the_references(backend, model):
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=-2, repetition_penalty=0.5)
    history, [table], start = random_prompt(8), shuffled_tables(backend, [12]), 0
    for _ in range(4):
        expected = reference_penalized(
            reference_logits(model, history)[-1], history, 8, sampling
        ).argmax()
        assert step(backend, [Slice(history[start:], start, table, sampling, (), history, 8)]) == [
            expected
        ]
        start, history = len(history), [*history, int(expected)]
    assert history[8:] != reference_answer(model, history[:8], 4)


def test_each_row_gets_its_own_penalties_in_float32(monkeypatch):
    monkeypatch.setattr(staging, "_BUFFER_BYTES", 100)  # so that they outgrow it
    logits = torch.randn(4, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).bfloat16()
    history = [7, 8, 9, 7, 7, 3, 4, 4, 257, 0]
    samplings = [
        Sampling(repetition_penalty=1.3),
        GREEDY,
        Sampling(presence_penalty=0.01, frequency_penalty=-0.7),
        Sampling(presence_penalty=-2, frequency_penalty=2, repetition_penalty=0.1),
    ]
    slices = [Slice([0], 9, [0], s, (), history, row + 1) for row, s in enumerate(samplings)]
    expected = [
        reference_penalized(logits[row], history, row + 1, s) for row, s in enumerate(samplings)
    ]
    actual = penalize(logits, slices, staging.Staging(logits.device))
    torch.testing.assert_close(actual, torch.stack(expected))


def test_a_launch_that_fails_midway_waits_for_what_it_queued(backend, monkeypatch):
    events = []

    def fail(*_):
        events.append("failed")
        raise MemoryError

    monkeypatch.setattr(backend.runner, "pick", fail)
    monkeypatch.setattr(staging.Staging, "end", lambda _: events.append("marked"))
    monkeypatch.setattr(staging.Staging, "wait", lambda _: events.append("waited"))
    (table,) = shuffled_tables(backend, [9])
    with pytest.raises(MemoryError):
        backend.launch([Slice([1, 2], 0, table, Sampling(temperature=1))])
    assert events[-3:] == ["failed", "marked", "waited"]


def mask_of(token_ids):
    return sum(1 << token_id for token_id in token_ids).to_bytes(-(-VOCAB_SIZE // 8), "little")


def test_masks_hold_for_their_own_rows_in_every_pass_and_leave_logprobs_alone(backend, model):
    prompt, some = random_prompt(6), [0, 9, 130, VOCAB_SIZE - 1]
    samplings = [Sampling(logprobs=0), None, GREEDY, Sampling(9, 50, 0.9, seed=1)]
    tables = shuffled_tables(backend, [6] * 4)
    slices = [Slice(prompt, 0, table, s) for table, s in zip(tables, samplings, strict=True)]
    tokens, [found] = backend.launch(slices, lambda: {0: mask_of(some), 2: mask_of([7, 8])})()
    expected = reference_logits(model, prompt)[-1].log_softmax(0)
    assert tokens[0] == some[expected[some].argmax()] != tokens[1] == expected.argmax()
    assert tokens[2] in (7, 8)
    assert found.chosen == pytest.approx(expected[tokens[0]].item(), abs=1e-4)


def test_masks_are_asked_for_after_the_launch_and_the_next_step_is_fed_their_token(backend, model):
    prompt, [table], known = random_prompt(3), shuffled_tables(backend, [9]), threading.Event()
    one = backend.launch(
        [Slice(prompt, 0, table, GREEDY)], lambda: known.wait(60) and {0: mask_of([5])}
    )
    with ThreadPoolExecutor(2) as threads:
        two = threads.submit(backend.launch, [Slice([0], 3, table, GREEDY, fed_from=0)])
        first = threads.submit(one)
        known.set()
        assert first.result().token_ids == [5]
        assert two.result()().token_ids == reference_answer(model, [*prompt, 5], 1)


def test_masks_that_fail_do_not_hold_up_the_next_step(backend, model):
    slices = [Slice([1], 0, [0], GREEDY)]
    with pytest.raises(ZeroDivisionError):
        backend.launch(slices, lambda: 1 / 0)()
    assert step(backend, slices) == reference_answer(model, [1], 1)


def test_a_bias_is_added_to_its_own_rows_logits(backend, model):
    logits = reference_logits(model, [1])[-1]
    (best, second, *_, last) = logits.argsort(descending=True).tolist()
    gap = (logits[best] - logits[last]).item()
    biases = [{last: gap - 0.01}, {last: gap + 0.01}, None, {best: -100, last: -1}]
    slices = [Slice([1], 0, [i], Sampling(logit_bias=bias)) for i, bias in enumerate(biases)]
    assert step(backend, slices) == [best, last, best, second]


def test_min_p_keeps_the_tokens_that_are_likely_enough_after_temperature(backend, model):
    top, top_ids = (reference_logits(model, [1])[-1] / 50).softmax(0).topk(3)
    min_p = ((top[1] + top[2]) / 2 / top[0]).item()
    rows = []
    for seed in range(8):
        samplings = [Sampling(50, seed=seed, min_p=each) for each in (min_p, 1, 0)]
        rows.append(step(backend, [Slice([1], 0, [i], s) for i, s in enumerate(samplings)]))
    two, one, every = map(set, zip(*rows, strict=True))
    assert (two, one) == (set(top_ids[:2].tolist()), {top_ids[0].item()})
    assert len(every) > 2
