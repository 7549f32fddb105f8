"""Drives a `Backend` directly, as a step loop would."""

import random

import pytest

from worker_runtime import models
from worker_runtime.backend import LoadError, Sampling, Slice
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import ModelSettings

GREEDY = Sampling()


def settings_for(model, **settings):
    defaults = {"device": "cpu", "kv_tokens": 1024, "threads": 1}
    return ModelSettings(model=str(model), **defaults | settings)


def load(model, **settings):
    return models.load(settings_for(model, **settings), lambda stage: None)


def pair_makers(decode, prefill):
    roles = {"decode": decode, "prefill": prefill}
    return models.load_pair(roles, PairSettings(), lambda stage: None)


def assert_refused(model, message, **settings):
    with pytest.raises(LoadError, match=message) as refusal:
        load(model, **settings)
    assert "\n" not in str(refusal.value)


def step(backend, slices):
    return backend.launch(slices)().token_ids


def shuffled_tables(backend, lengths, seed=0):
    """A block table for each length, from a pool whose every slot now holds NaN."""
    backend.kv.cache.fill_(float("nan"))
    block_tokens = backend.kv.cache.shape[2]
    free = random.Random(seed).sample(range(backend.kv.blocks), backend.kv.blocks)
    return [[free.pop() for _ in range(-(-length // block_tokens))] for length in lengths]


def generate(backend, prompts, max_tokens, *, chunk_tokens=10**6, samplings=None):
    """Runs the prompts together. Short ones decode while long ones are still in prefill."""
    samplings = samplings or [GREEDY] * len(prompts)
    tables = shuffled_tables(backend, [len(prompt) + max_tokens for prompt in prompts])
    tokens = [list(prompt) for prompt in prompts]
    computed = [0] * len(prompts)
    while live := [i for i, p in enumerate(prompts) if len(tokens[i]) < len(p) + max_tokens]:
        live.sort(key=lambda i: computed[i] < len(prompts[i]))
        slices, sampled = [], []
        for i in live:
            start, chunk = computed[i], tokens[i][computed[i] : computed[i] + chunk_tokens]
            computed[i] += len(chunk)
            last = computed[i] == len(tokens[i])
            slices.append(Slice(chunk, start, tables[i], samplings[i] if last else None))
            sampled += [i] * last
        for i, token in zip(sampled, step(backend, slices), strict=True):
            tokens[i].append(token)
    return [all_tokens[len(prompt) :] for all_tokens, prompt in zip(tokens, prompts, strict=True)]


def logits(backend, slices):
    """The sampled slices' logits, in float32 on the CPU."""
    import torch

    with torch.inference_mode():
        return torch.cat([part.float().cpu() for _, part in backend.logits(slices)])
