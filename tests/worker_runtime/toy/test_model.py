import math
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models.backends import step
from worker_runtime.backend import Sampling, Slice
from worker_runtime.toy import EOS_TOKEN_ID, ToyModel, reference_answer, reference_logprobs
from worker_runtime.toy.pool import ToyPool


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    prompts=st.lists(st.binary(min_size=1, max_size=30), min_size=1, max_size=3),
    block_tokens=st.integers(1, 20),
    chunk=st.integers(1, 30),
    sampling=st.builds(Sampling, st.sampled_from([0, 0.7]), seed=st.integers(-(2**63), 2**63 - 1)),
)
def test_any_batch_chunk_and_block_size_give_the_reference(prompts, block_tokens, chunk, sampling):
    toy = ToyModel(120, block_tokens)
    sequences, computed = [list(prompt) for prompt in prompts], [0] * len(prompts)
    while live := [i for i, tokens in enumerate(sequences) if len(tokens) < len(prompts[i]) + 4]:
        slices = []
        for i in live:
            start, computed[i] = computed[i], min(computed[i] + chunk, len(sequences[i]))
            samples = sampling if computed[i] == len(sequences[i]) else None
            slices.append(
                Slice(sequences[i][start : computed[i]], start, range(i, 120, 3), samples)
            )
        sampled = [i for i, item in zip(live, slices, strict=True) if item.sampling]
        for i, token_id in zip(sampled, step(toy, slices), strict=True):
            sequences[i].append(token_id)
    toy.kv.close()
    more = {"temperature": sampling.temperature, "seed": sampling.seed, "ignore_eos": True}
    assert sequences == [[*prompt, *reference_answer(prompt, 4, **more)] for prompt in prompts]


def test_every_kv_entry_and_the_order_of_blocks_count():
    toy = ToyModel(8, 4)

    def next_tokens(blocks):
        return step(toy, [Slice([7], 13, blocks, Sampling(1, seed=seed)) for seed in range(4)])

    step(toy, [Slice(range(13), 0, [0, 1, 2, 3], None)])
    right = next_tokens([0, 1, 2, 3])
    assert next_tokens([1, 0, 2, 3]) != right
    for position in range(13):
        toy.kv.words.flat[position] ^= 1
        assert next_tokens([0, 1, 2, 3]) != right
        toy.kv.words.flat[position] ^= 1


def test_weights_span_data_and_a_used_seed_each_change_the_answer():
    changes = [
        {},
        {"weights": "v2"},
        {"temperature": 1},
        {"temperature": 1, "seed": 1},
        {"encoder_spans": [(1, 2, b"cat")]},
        {"encoder_spans": [(1, 2, b"dog")]},
    ]
    assert len({tuple(reference_answer("hello", 8, **more)) for more in changes}) == len(changes)
    assert reference_answer("hello", 8, seed=1) == reference_answer("hello", 8)
    assert ToyModel(1, 4, "v2").card.weights != ToyModel(1, 4).card.weights


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_makes_repeats_rarer(penalty):
    plain = reference_answer("hello", 200, ignore_eos=True)
    penalized = reference_answer("hello", 200, ignore_eos=True, **{penalty: 2})
    assert len(set(penalized)) > len(set(plain)) + 10


def test_logprobs_are_those_of_a_distribution_whose_likeliest_token_is_chosen():
    for token_id, logprobs in reference_logprobs("hello", 8, logprobs=257):
        assert (token_id, logprobs.chosen) == (logprobs.top_token_ids[0], max(logprobs.top))
        assert sorted(logprobs.top_token_ids) == list(range(257))
        assert sum(map(math.exp, logprobs.top)) == pytest.approx(1)


def test_about_one_token_in_257_ends_an_answer():
    endless = reference_answer("hello", 25_700, ignore_eos=True)
    assert 70 < endless.count(EOS_TOKEN_ID) < 130
    assert reference_answer("hello", 25_700) == endless[: endless.index(EOS_TOKEN_ID) + 1]


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux can share the pool")
def test_a_pool_is_mapped_only_if_it_is_the_one_described():
    source, destination = ToyPool(2, 4), ToyPool(2, 4)
    source.words[1] = [1, 2, 3, 4]
    assert destination.attach(source.share()).gather([1]).tolist() == [[1, 2, 3, 4]]
    with pytest.raises(OSError, match="not the source's pool"):
        destination.attach({**source.share(), "fd": destination.share()["fd"]})
