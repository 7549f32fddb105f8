"""A checkpoint's weights and config mean what they mean to transformers, in either model code."""

import pytest
import torch

from tests.support.models.backends import GREEDY, assert_refused, load, logits, shuffled_tables
from tests.support.models.checkpoints import (
    edit,
    edit_weights,
    random_prompt,
    reference_logits,
    write_checkpoint,
)
from worker_runtime.backend import Slice
from worker_runtime.models.checkpoint.config import ARCHITECTURES, parse_config

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PROMPT = random_prompt(40)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
IMPLS = pytest.mark.parametrize(
    "impl", ["baton", pytest.param("transformers", marks=pytest.mark.slow)]
)


def assert_as_transformers(folder, impl):
    backend = load(folder, model_impl=impl)
    actual = logits(backend, [Slice(PROMPT, 0, shuffled_tables(backend, [40])[0], GREEDY)])
    torch.testing.assert_close(actual, reference_logits(folder, PROMPT)[-1:], atol=1e-4, rtol=0)


def renaming(rename):
    return lambda tensors: tensors.update({rename(name): tensors.pop(name) for name in [*tensors]})


def add_unused(tensors):
    tensors["model.layers.0.self_attn.q_proj.bias"] = torch.ones(144)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)


WEIGHTS = {
    "tied, with another head stored": (True, lambda tensors: None),
    "tied, with only the head stored": (True, lambda tensors: tensors.pop(EMBEDDING)),
    "no prefix": (False, renaming(lambda name: name.removeprefix("model."))),
    "two prefixes": (False, renaming(lambda name: f"model.{name}")),
    "a bias and a RoPE that the config does not use": (False, add_unused),
    "float64": (False, lambda tensors: tensors.update({HEAD: tensors[HEAD].double()})),
}


@IMPLS
@pytest.mark.parametrize("case", WEIGHTS)
def test_weights_as_people_store_them(folder, case, impl):
    tied, change = WEIGHTS[case]
    edit(folder / "config.json", tie_word_embeddings=tied)
    edit_weights(folder, change)
    assert_as_transformers(folder, impl)


@IMPLS
def test_a_head_that_is_neither_tied_nor_stored_is_not_made_up(folder, impl):
    edit_weights(folder, lambda tensors: tensors.pop(HEAD))
    assert_refused(folder, "lacks lm_head.weight", model_impl=impl)


@pytest.mark.parametrize(
    "changes",
    [
        {"original_max_position_embeddings": 32},
        {"rope_parameters": LLAMA3, "max_position_embeddings": 64},
        {"rope_parameters": None, "rope_theta": 50.0, "without": ["max_position_embeddings"]},
        {"rope_scaling": {"rope_type": "default"}, "rope_theta": 50.0},
    ],
    ids=str,
)
def test_rope_parameters_wherever_they_stand(folder, changes):
    edit(folder / "config.json", **changes)
    assert_as_transformers(folder, "baton")


def test_the_config_may_name_the_weights_file(folder, tmp_path):
    other = write_checkpoint(tmp_path / "other", seed=1)
    (other / "model.safetensors").rename(folder / "tuned.safetensors")
    edit(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_as_transformers(folder, "baton")


@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.parametrize(
    "given", [{}, {"num_attention_heads": 64}, {"num_key_value_heads": None}], ids=str
)
def test_keys_that_are_left_out_have_transformers_defaults(family, given):
    import transformers

    ours = parse_config({"model_type": family, **given})
    theirs = transformers.AutoConfig.for_model(family, **given)
    expected = {
        "vocab_size": theirs.vocab_size,
        "hidden_size": theirs.hidden_size,
        "mlp_size": theirs.intermediate_size,
        "layers": theirs.num_hidden_layers,
        "heads": theirs.num_attention_heads,
        "kv_heads": theirs.num_key_value_heads,
        "head_dim": getattr(theirs, "head_dim", theirs.hidden_size // theirs.num_attention_heads),
        "context_tokens": theirs.max_position_embeddings,
        "norm_eps": theirs.rms_norm_eps,
        "rope_theta": theirs.rope_parameters["rope_theta"],
        "tied_embeddings": theirs.tie_word_embeddings,
    }
    assert {name: getattr(ours, name) for name in expected} == expected


def test_a_fingerprint_is_the_same_as_in_earlier_releases(folder):
    """Or a rolling upgrade would split a model's workers. A copy of a tied head does not count."""

    def count(tensors):
        for name, tensor in tensors.items():
            tensors[name] = (
                torch.arange(tensor.numel(), dtype=torch.float32).view_as(tensor) / 2**20
            )

    edit_weights(folder, count)
    fingerprints = [load(folder).card.weights, load(folder, random_weights=True).card.weights]
    edit(folder / "config.json", tie_word_embeddings=True)
    fingerprints.append(load(folder).card.weights)
    assert fingerprints == [
        "7c1ef17e62175789-float32",
        "2124eeb0455c00ce-float32",
        "b9528e3bda31449d-float32",
    ]
