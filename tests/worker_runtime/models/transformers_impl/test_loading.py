import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.models.backends import assert_refused, generate, load, settings_for
from tests.support.models.checkpoints import edit, edit_weights, random_prompt, write_checkpoint
from worker_runtime import models

PROMPTS = [random_prompt(30)]


def test_the_log_says_whose_code_runs_and_why(folder):
    def said(**settings):
        stages = []
        models.load(settings_for(folder, **settings), stages.append)
        return next(stage for stage in stages if stage.startswith("running"))

    assert said() == "running Baton's own forward pass"
    assert said(model_impl="transformers").endswith("as --model-impl asks")
    edit(folder / "config.json", hidden_act="gelu")
    assert said() == (
        "running transformers' model code with Baton's attention, "
        "since Baton's own forward pass lacks hidden_act 'gelu'"
    )


@pytest.mark.slow
def test_the_fingerprint_follows_the_weights_and_the_config_alone(tiny, tmp_path, pytestconfig):
    folder = write_checkpoint(tmp_path / "shards", "mistral", shard_bytes=50_000)
    edit(folder / "config.json", _name_or_path="elsewhere", transformers_version="5.0.0")
    script = (
        "import sys, tests.support.models.backends as b; print(b.load(sys.argv[1]).card.weights)"
    )
    there = subprocess.check_output(
        [sys.executable, "-c", script, folder], cwd=pytestconfig.rootpath, text=True
    )
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    cards = [load(folder, **s).card for s in ({}, {"dtype": "float16"}, {"random_weights": True})]
    assert cards[0].weights == there.strip()
    edit_weights(folder, lambda t: t["model.layers.1.mlp.up_proj.weight"][40, 41].add_(1e-6))
    cards.append(load(folder).card)
    edit(folder / "config.json", sliding_window=12)
    cards.append(load(folder).card)
    assert len({card.weights for card in cards}) == 5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe", "gpt2", "gpt_oss"])
def test_random_weights_need_only_a_config_and_are_seeded(tiny, tmp_path, family):
    shutil.copy(tiny(family) / "config.json", tmp_path)
    first, second = (load(tmp_path, random_weights=True).model.module for _ in range(2))
    assert all(map(torch.equal, first.parameters(), second.parameters()))
    assert all(parameter.any() for parameter in first.parameters())
    assert_refused(tmp_path, "has no model.safetensors.*--random-weights")


@pytest.mark.slow
def test_a_multimodal_checkpoint_needs_and_keeps_only_its_text_part(tiny, tmp_path):
    def drop_vision(tensors):
        for name in [name for name in tensors if "vision_tower" in name]:
            del tensors[name]

    whole = load(tiny("gemma3"))
    assert not any("vision" in name for name in whole.model.module.state_dict())
    edit_weights(shutil.copytree(tiny("gemma3"), tmp_path, dirs_exist_ok=True), drop_vision)
    assert generate(load(tmp_path), PROMPTS, 5) == generate(whole, PROMPTS, 5)


@pytest.mark.slow
def test_the_pool_is_planned_from_the_traced_kv(tiny):
    backend = load(tiny("mistral"), kv_tokens=None, max_sequences=3)
    assert backend.kv.cache.shape == (2, 3 * 4096 // 16, 16, 2, 2, 12)
    token_bytes = 2 * 2 * 2 * 12 * 4
    assert_refused(tiny("mistral"), f"needs {token_bytes * 1024}.00 GiB", kv_tokens=2**40)
    assert load(tiny("mistral"), kv_tokens=1, block_tokens=1).kv.blocks == 1


@pytest.mark.slow
def test_replacing_the_weights_file_does_not_change_a_loaded_model(tiny, tmp_path):
    backend = load(shutil.copytree(tiny("mistral"), tmp_path, dirs_exist_ok=True))
    before, file = generate(backend, PROMPTS, 5), tmp_path / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert generate(backend, PROMPTS, 5) == before
